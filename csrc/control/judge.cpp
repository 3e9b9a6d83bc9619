#include "control/judge.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/clock.h"

namespace bucketline {

Judge::Judge(int rank, std::vector<std::string> hostnames, size_t lanes, Timeouts timeouts,
             Labels labels, std::vector<int> hosts)
    : peers_(rank, std::move(hostnames), std::move(labels), lanes, std::move(hosts)),
      timeouts_(timeouts),
      lanes_(lanes),
      watches_(lanes + peers_.size()) {
  for (size_t lane = 0; lane < lanes; ++lane) watches_[lane].stall.lane = lane;
  for (int peer = 0; std::cmp_less(peer, peers_.size()); ++peer) {
    if (peer != rank) watches_[lanes + peer].stall.peer = peer;
  }
}

void Judge::hear(int peer, const Report& report) {
  const Report& before = peers_[peer].report;
  for (size_t lane = 0; lane < lanes_; ++lane) {
    if (report.lanes[lane].has_moved_since(before.lanes[lane])) {
      watches_[lane].moved_anywhere_at = time_;
    }
  }
  if (report.transfers.has_moved_since(before.transfers)) {
    watches_[lanes_ + peer].moved_anywhere_at = time_;
  }
  peers_.hear(peer, report, time_);
  std::erase(warned_of_, peer);
}

void Judge::suspect(int peer, const std::string& symptom) {
  if (suspicion_) return;
  suspicion_ = {peer, symptom, time_};
  must_ask_ = true;
}

void Judge::hear_relayed(const Failure& verdict) {
  if (verdict.kind != FailureKind::kPeer && verdict.kind != FailureKind::kTimeout) return;
  if (relayed_) return;
  relayed_ = {verdict, time_};
  must_ask_ = true;
}

Failure Judge::failure_of(FailureKind kind, const Blame& blame) const {
  Failure failure{kind, blame.reason, peers_.labels().of(blame.ranks)};
  std::ranges::sort(failure.ranks);
  return failure;
}

std::optional<Failure> Judge::find_mismatch(size_t lane) {
  Watch& watch = watches_[lane];
  const LaneView& own = watch.stall.view;
  const Labels& labels = peers_.labels();
  std::map<int, Signature> calls = {{labels.of(peers_.own_rank()), own.call}};
  const auto in_this_call = [&](const PeerTable::Peer& peer) {
    return peer.report.lanes[lane].phase == own.phase;
  };
  for (const int rank : peers_.where(in_this_call)) {
    const Signature& call = calls[labels.of(rank)] = peers_[rank].report.lanes[lane].call;
    if (call != own.call && !watch.mismatched_at) watch.mismatched_at = time_;
  }
  // The odd one out shows only against the others, so latecomers get a moment.
  if (!watch.mismatched_at ||
      (calls.size() < peers_.size() && time_ - *watch.mismatched_at < kAnswerWithin)) {
    return std::nullopt;
  }
  Failure failure = explain_mismatch(calls, watch.stall.name_lane(peers_), own.finished());
  const auto late = peers_.where([&](const PeerTable::Peer& peer) { return !in_this_call(peer); });
  if (!late.empty()) {
    failure.message += text("; ", list_ranks(labels.of(late)), " had not made the call yet");
  }
  return failure;
}

double Judge::inquire() {
  must_ask_ = true;
  return time_ + kLongestTick + kAnswerWithin;
}

Failure Judge::explain_delay(size_t lane) const {
  if (const auto own = blame_own_side(peers_, time_))
    return failure_of(FailureKind::kTimeout, *own);
  return failure_of(FailureKind::kTimeout,
                    blame_late(lane, watches_[lane].stall.view, peers_, time_));
}

// A silent rank may come back, so the call goes on waiting. But the log need not wait for that.
void Judge::warn_of_silence(const Stall& stall, Ruling& ruling) {
  const std::vector<int> silent = peers_.silent(time_ + kAnswerWithin - kWarnOfSilenceAfter);
  if (time_ - stall.since < kWarnOfSilenceAfter || std::ranges::includes(warned_of_, silent))
    return;
  const std::optional<Blame> blame = blame_silent(stall, peers_, time_);
  if (!blame) return;
  warned_of_ = peers_.silent(time_);
  ruling.warning = text("rank ", peers_.labels().of(peers_.own_rank()), " has waited ",
                        static_cast<int>(time_ - stall.since), " s in ", stall.describe(peers_),
                        ": ", blame->reason, ". It waits on, for up to ", timeouts_.call, " s");
}

void Judge::rule_on_stall(Watch& watch, int awaited, Ruling& ruling) {
  const double stalled = time_ - watch.moved_anywhere_at;
  const double limit =
      watch.warned ? timeouts_.call : std::min(timeouts_.call, timeouts_.warn_after);
  const bool was_overdue =
      std::exchange(watch.is_overdue, stalled >= std::max(limit, kAskAfter + kCheckInterval));
  if (!watch.is_overdue) return;
  // What the ranks said last may be old, or they may not have been asked at all.
  if (!was_overdue) {
    must_ask_ = true;
    return;
  }
  const bool may_wait = stalled < limit + 4 * kAnswerWithin;
  const std::vector<int> stopped = peers_.silent_beyond_a_pause(time_);
  const bool may_be_paused = peers_.silent(time_) != stopped;
  if (may_wait && may_be_paused) return;
  const int own = peers_.labels().of(peers_.own_rank());
  std::optional<Blame> blame;
  // Even if ranks keep pausing in turn, the cause is the one that was absent all along.
  if (may_be_paused && stopped.empty()) blame = blame_absent(watch.stall, peers_);
  if (!blame) blame = blame_silent(watch.stall, peers_, time_);
  // An open question may yet turn out to be silence.
  if (!blame && has_answers()) blame = blame_absent(watch.stall, peers_);
  if (!blame) {
    if (may_wait) return;
    blame = {{}, "every rank answers, but no data moves"};
    if (awaited >= 0) {
      blame = {{awaited},
               text(blame->reason, " between ", peers_.describe({awaited}), " and rank ", own)};
    }
  }
  const std::string call = watch.stall.describe(peers_);
  if (limit == timeouts_.call) {
    blame->reason = text(call, ", timed out after ", limit, " s: ", blame->reason);
    ruling.failure = failure_of(FailureKind::kTimeout, *blame);
  } else {
    watch.warned = true;
    ruling.warning = text("rank ", own, " has waited ", limit, " s in ", call, ": ", blame->reason);
  }
}

void Judge::rule_on(Watch& watch, const LaneStatus& status, Ruling& ruling) {
  Stall& stall = watch.stall;
  const LaneView view = status.view();
  if (view.has_moved_since(stall.view)) {
    stall.view = view;
    stall.since = watch.moved_anywhere_at = time_;
    watch.warned = false;
  }
  if (!view.is_active()) return;
  if (stall.lane) ruling.failure = find_mismatch(*stall.lane);
  if (watch.mismatched_at) return;
  if (const auto departed = blame_departed(stall, peers_, time_)) {
    ruling.failure = failure_of(FailureKind::kPeer, *departed);
  } else {
    warn_of_silence(stall, ruling);
    rule_on_stall(watch, stall.lane ? status.awaited() : stall.peer, ruling);
  }
}

std::optional<Failure> Judge::rule_on(const Suspicion& suspicion) const {
  const auto is_mismatched = [](const Watch& watch) { return watch.mismatched_at.has_value(); };
  if (time_ - suspicion.since < kAnswerWithin + kAskAfter ||
      std::ranges::any_of(watches_, is_mismatched)) {
    return std::nullopt;
  }
  const std::string symptom = text(peers_.describe({suspicion.peer}), " ", suspicion.symptom);
  if (const auto own = blame_own_side(peers_, time_)) return failure_of(FailureKind::kPeer, *own);
  const std::vector<int> silent = peers_.silent(time_);
  if (!silent.empty()) {
    return failure_of(FailureKind::kPeer,
                      {silent, text(peers_.describe(silent), " cannot be reached; ", symptom)});
  }
  return failure_of(suspicion.peer == peers_.own_rank() ? FailureKind::kOther : FailureKind::kPeer,
                    {{suspicion.peer}, symptom});
}

// A rank that was merely late in one group, or gave that group up, is of no harm to the others.
std::optional<Failure> Judge::rule_on(const RelayedVerdict& relayed) const {
  const Failure& verdict = relayed.verdict;
  const auto blamed_among = [&](std::vector<int> ranks) {
    std::erase_if(ranks, [&](int rank) {
      return std::ranges::count(verdict.ranks, peers_.labels().of(rank)) == 0;
    });
    return ranks;
  };
  const auto is_lost = [&](const PeerTable::Peer& peer) {
    return verdict.kind == FailureKind::kPeer && peer.presence == PeerTable::Presence::kLost;
  };
  const std::vector<int> lost = blamed_among(peers_.where(is_lost));
  const std::vector<int> silent = verdict.kind == FailureKind::kTimeout
                                      ? peers_.silent_beyond_a_pause(time_)
                                      : peers_.silent(time_);
  const std::vector<int> down = lost.empty() ? blamed_among(silent) : lost;
  if (down.empty()) return std::nullopt;
  // A larger group sees better which side of a broken link is cut off.
  if (const auto own = blame_own_side(peers_, time_); own && lost.empty()) {
    return failure_of(verdict.kind, *own);
  }
  if (down.size() == verdict.ranks.size()) return verdict;
  // The others are none of this group's ranks, and may have been gone for long.
  const char* fate = lost.empty() ? " stopped answering" : " died";
  return failure_of(verdict.kind, {down, peers_.describe(down) + fate});
}

std::vector<int> Judge::choose_whom_to_ask() {
  const auto is_stuck = [this](const Watch& watch) {
    return watch.stall.view.is_active() && time_ - watch.stall.since >= kAskAfter;
  };
  const bool is_due =
      time_ >= next_question_at_ && (suspicion_ || std::ranges::any_of(watches_, is_stuck));
  if (!std::exchange(must_ask_, false) && !is_due) return {};
  // In a large job, a waiting rank asks at most 500 questions a second.
  next_question_at_ = time_ + std::max(kAskAfter, static_cast<double>(peers_.size()) / 500);
  return peers_.ask(time_);
}

Judge::Ruling Judge::rule(double elapsed, std::span<const LaneStatus> lanes,
                          std::span<const LaneStatus> transfers) {
  time_ += std::min(elapsed, kLongestTick);
  Ruling ruling;
  if (relayed_) ruling.failure = rule_on(*relayed_);
  if (relayed_ && time_ - relayed_->since > 4 * kAnswerWithin) relayed_.reset();
  for (size_t i = 0; i < lanes_ + transfers.size() && !ruling.failure; ++i) {
    const LaneStatus& status = i < lanes_ ? lanes[i] : transfers[i - lanes_];
    // A receive may be posted hours ahead, so a transfer's timeout runs only while it is awaited.
    if (i >= lanes_ && !status.has_waiters() && !transfers[peers_.own_rank()].has_waiters()) {
      watches_[i].moved_anywhere_at = time_;
    }
    rule_on(watches_[i], status, ruling);
  }
  if (!ruling.failure && suspicion_) ruling.failure = rule_on(*suspicion_);
  ruling.ask = choose_whom_to_ask();
  return ruling;
}

}  // namespace bucketline
