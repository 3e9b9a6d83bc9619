#include "control/auditor.h"

#include <algorithm>

#include "base/clock.h"
#include "control/peer_table.h"

namespace bucketline {
namespace {

constexpr double kSecondsBetweenAudits = 1;
// An older difference is still found, since each hash covers all earlier calls, but not described.
constexpr size_t kCallsRemembered = 8192;

}  // namespace

const Digest& Auditor::Log::nearest(uint64_t count) const {
  const uint64_t first = recent.front().count;
  return recent[std::clamp(count, first, recent.back().count) - first];
}

void Auditor::record(uint32_t lane, const Signature& call) {
  Log& log = logs_[lane];
  if (log.recent.empty()) {
    log.recent.emplace_back();
    log.matched.resize(has_left_.size());
  }
  const Digest& before = log.recent.back();
  log.recent.push_back({before.count + 1, call.tag(before.hash), call});
  if (log.recent.size() > kCallsRemembered) log.recent.pop_front();
  if (call.on_gpu == 0) return;
  log.on_gpu_until = log.recent.back().count;
  ++log.calls_on_gpu;
}

Audit Auditor::answer(const Audit& question) const {
  const auto log = logs_.find(question.lane);
  if (log == logs_.end()) return {.lane = question.lane};
  return {.lane = question.lane, .digest = log->second.nearest(question.digest.count)};
}

std::vector<Audit> Auditor::last_words() const {
  std::vector<Audit> words;
  words.reserve(logs_.size());
  for (const auto& [lane, log] : logs_)
    words.push_back({.lane = lane, .digest = log.recent.back()});
  return words;
}

void Auditor::hear(int peer, const Audit& answer) {
  const auto log = logs_.find(answer.lane);
  if (log != logs_.end()) log->second.unread[peer] = answer.digest;
}

void Auditor::ask_all() {
  for (auto& [lane, log] : logs_) log.due_from_all = log.on_gpu_until;
  next_round_at_ = 0;
}

bool Auditor::owes(const Log& log, int peer, uint64_t count) const {
  return peer != rank_ && !has_left_[peer] && log.matched[peer] < count;
}

bool Auditor::is_settled() const {
  for (const auto& [lane, log] : logs_) {
    for (int peer = 0; peer < std::ssize(has_left_); ++peer) {
      if (owes(log, peer, log.due_from_all)) return false;
    }
    const auto can_be_read = [&recent = log.recent](const auto& each) {
      return each.second.count <= recent.back().count;
    };
    if (std::ranges::any_of(log.unread, can_be_read)) return false;
  }
  return !search_;
}

void Auditor::compare(uint32_t lane, Log& log) {
  std::erase_if(log.unread, [&](const auto& each) {
    const auto& [peer, theirs] = each;
    const Digest& own = log.nearest(theirs.count);
    if (own.count != theirs.count) return own.count > theirs.count;
    if (own.hash == theirs.hash) {
      log.matched[peer] = std::max(log.matched[peer], own.count);
    } else if (!search_) {
      search_ = {lane, peer, log.recent.front().count, theirs};
    }
    if (!search_ || search_->lane != lane) return true;
    if (peer == search_->peer && own.hash != theirs.hash && own.count < search_->differing.count) {
      search_->differing = theirs;
      search_->calls.clear();
    }
    if (own.count == search_->differing.count) search_->calls[labels_.of(peer)] = theirs.last;
    return true;
  });
}

void Auditor::continue_search(Search& search, double time, Ruling& ruling) {
  const uint64_t low = std::max(search.equal_until, logs_[search.lane].matched[search.peer]);
  const uint64_t high = search.differing.count;
  const bool is_found = low + 1 >= high || has_left_[search.peer];
  const uint64_t next = is_found ? high : low + (high - low) / 2;
  const bool is_new = std::exchange(search.asked_about, next) != next;
  if (is_new) search.asked_at = time;
  const bool have_all_answered = is_found && search.calls.size() + 1 == has_left_.size();
  if (have_all_answered || time - search.asked_at > kAnswerWithin) {
    ruling.failure = conclude_search(search);
    return;
  }
  if (!is_new && time < next_round_at_) return;
  next_round_at_ = time + kCheckInterval;
  for (int peer = 0; peer < std::ssize(has_left_); ++peer) {
    if (is_found ? peer == rank_ || search.calls.contains(labels_.of(peer)) : peer != search.peer) {
      continue;
    }
    ruling.questions.push_back({peer, {.is_question = 1, .lane = search.lane, .digest = {next}}});
  }
}

Failure Auditor::conclude_search(const Search& search) const {
  const uint64_t count = search.differing.count;
  const Log& log = logs_.at(search.lane);
  const Digest& own = log.nearest(count);
  const std::string lane = text("GPU lane ", search.lane);
  if (own.count != count || own.last == search.differing.last) {
    std::vector<int> pair = labels_.of({rank_, search.peer});
    std::ranges::sort(pair);
    return {FailureKind::kMismatch,
            text(list_ranks(pair), " disagree on an earlier call of ", lane), pair};
  }
  std::map<int, Signature> calls = search.calls;
  calls[labels_.of(rank_)] = own.last;
  const auto since = std::ranges::count_if(
      log.recent, [&](const Digest& each) { return each.count >= count && each.last.on_gpu != 0; });
  return explain_mismatch(calls, lane, log.calls_on_gpu - since);
}

Auditor::Ruling Auditor::rule(double time) {
  Ruling ruling;
  for (auto& [lane, log] : logs_) compare(lane, log);
  if (search_) {
    continue_search(*search_, time, ruling);
    return ruling;
  }
  const bool is_routine_due = time >= next_routine_at_;
  if (!is_routine_due && time < next_round_at_) return ruling;
  if (is_routine_due) next_routine_at_ = time + kSecondsBetweenAudits;
  next_round_at_ = time + kAskAfter;
  const int ranks = static_cast<int>(has_left_.size());
  for (const auto& [lane, log] : logs_) {
    for (int peer = 0; peer < ranks; ++peer) {
      const bool is_routine = is_routine_due && peer == (rank_ + 1) % ranks;
      const uint64_t count = is_routine ? log.on_gpu_until : log.due_from_all;
      if (!owes(log, peer, count)) continue;
      ruling.questions.push_back(
          {peer, {.is_question = 1, .lane = lane, .digest = {log.on_gpu_until}}});
    }
  }
  return ruling;
}

}  // namespace bucketline
