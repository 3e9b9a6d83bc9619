#include "control/monitor.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <utility>

#include "base/clock.h"
#include "base/thread.h"

namespace bucketline {

Monitor::Monitor(int rank, std::vector<std::string> hostnames, Labels labels,
                 std::vector<Descriptor> connections, int lanes, Patience patience,
                 std::function<void()> on_failure)
    : rank_(rank),
      labels_(std::move(labels)),
      lanes_(2 * static_cast<size_t>(lanes)),
      transfers_(connections.size()),
      on_failure_(std::move(on_failure)),
      judge_(rank, std::move(hostnames), lanes_.size(), patience, labels_),
      auditor_(rank, static_cast<int>(connections.size()), labels_) {
  const auto world_size = static_cast<int>(connections.size());
  const MessageParser parser(world_size, lanes_.size(), !labels_.are_the_groups_own());
  for (Descriptor& socket : connections) connections_.push_back({std::move(socket), parser, {}});
  thread_ = start_thread("bucketline-ctl", [this] {
    try {
      run();
    } catch (const std::exception& error) {
      blame_self(text("failed: ", error.what()), FailureKind::kOther);
    }
    connections_.clear();
  });
}

std::optional<Failure> Monitor::failure() const {
  if (!has_failed()) return std::nullopt;
  const std::lock_guard lock(mutex_);
  return failure_;
}

void Monitor::fail(const Failure& failure) {
  {
    const std::lock_guard lock(mutex_);
    if (failure_) return;
    failure_ = failure;
    failed_.store(true, std::memory_order_release);
  }
  doorbell_.ring();
  judge_consulted_.notify_all();
  on_failure_();
}

void Monitor::pronounce(const Failure& failure) {
  const std::lock_guard lock(mutex_);
  if (!pronounced_) pronounced_ = failure;
  doorbell_.ring();
}

void Monitor::withdraw(const Failure& failure) {
  if (has_failed()) return;
  has_spread_ = true;
  fail(failure);
}

void Monitor::blame_self(const std::string& reason, FailureKind kind) {
  fail({kind, text("rank ", labels_.of(rank_), " ", reason), {labels_.of(rank_)}});
}

void Monitor::suspect(int rank, const std::string& symptom) {
  const std::lock_guard lock(mutex_);
  judge_.suspect(rank, symptom);
  doorbell_.ring();
}

void Monitor::join(std::shared_ptr<Relay> relay) {
  relay->join(this, [this](const Failure& verdict) {
    const std::lock_guard lock(mutex_);
    judge_.overhear(verdict);
    doorbell_.ring();
  });
  const std::lock_guard lock(mutex_);
  relay_ = std::move(relay);
}

Failure Monitor::explain_delay(size_t lane) {
  std::unique_lock lock(mutex_);
  judge_.inquire();
  doorbell_.ring();
  judge_consulted_.wait_for(lock, std::chrono::duration<double>(kAnswerWithin / 2),
                            [this] { return judge_.has_answers(); });
  return judge_.explain_delay(lane);
}

void Monitor::record(int lane, const Signature& call) {
  const std::lock_guard lock(mutex_);
  audited_ |= 1U << lane;
  auditor_.record(lane, call);
}

void Monitor::audit() {
  std::unique_lock lock(mutex_);
  auditor_.ask_all();
  doorbell_.ring();
  judge_consulted_.wait_for(lock, std::chrono::duration<double>(4 * kAnswerWithin),
                            [this] { return has_failed() || closing_ || auditor_.is_settled(); });
}

void Monitor::set_timeout(double seconds) {
  const std::lock_guard lock(mutex_);
  judge_.set_timeout(seconds);
}

void Monitor::shorten_timeout(double seconds) {
  const std::lock_guard lock(mutex_);
  judge_.set_timeout(std::min(seconds, judge_.timeout()));
}

std::optional<std::string> Monitor::take_warning() {
  const std::lock_guard lock(mutex_);
  return std::exchange(warning_, std::nullopt);
}

void Monitor::close() {
  if (!thread_.joinable()) return;
  closing_ = true;
  doorbell_.ring();
  thread_.join();
  if (relay_) relay_->leave(this);
}

void Monitor::run() {
  double before = now();
  for (bool last = false; !last;) {
    exchange_messages();
    last = closing_;
    const double time = now();
    if (!has_failed() && !last) consult_judge(time - std::exchange(before, time));
    if (const auto own = failure()) spread(*own);
  }
  std::unique_lock lock(mutex_);
  const std::vector<Audit> last_words = auditor_.last_words();
  lock.unlock();
  for (int peer = 0; peer < std::ssize(connections_); ++peer) {
    for (const Audit& audit : last_words) post(peer, audit);
    post_report(peer, Report::Reason::kGoodbye);
  }
}

void Monitor::exchange_messages() {
  std::vector<pollfd> watched;
  watched.reserve(connections_.size() + 1);
  for (const Connection& connection : connections_) {
    watched.push_back({connection.socket.get(), POLLIN, 0});
  }
  watched.push_back({doorbell_.get(), POLLIN, 0});
  poll(watched.data(), watched.size(), static_cast<int>(kCheckInterval * 1000));
  if (watched.back().revents != 0) doorbell_.silence();
  for (int peer = 0; peer < std::ssize(connections_); ++peer) {
    if (watched[peer].revents != 0) receive_from(peer);
    connections_[peer].flush();
  }
}

void Monitor::receive_from(int peer) {
  Connection& connection = connections_[peer];
  std::array<char, 4096> bytes{};
  const ssize_t count = recv(connection.socket.get(), bytes.data(), bytes.size(), MSG_DONTWAIT);
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
  if (count <= 0) {
    connection.socket = {};
    const std::lock_guard lock(mutex_);
    judge_.lose(peer);
    auditor_.lose(peer);
    return;
  }
  connection.parser.feed({bytes.data(), static_cast<size_t>(count)});
  try {
    while (const auto message = connection.parser.next()) {
      if (const auto* heard = std::get_if<Report>(&*message)) {
        if (heard->reason == Report::Reason::kQuestion) post_report(peer, Report::Reason::kAnswer);
        const std::lock_guard lock(mutex_);
        judge_.hear(peer, *heard);
      } else if (const auto* audit = std::get_if<Audit>(&*message)) {
        hear(peer, *audit);
      } else if (!has_failed()) {
        spread(std::get<Failure>(*message));
      }
    }
  } catch (const Error& error) {
    connection.socket = {};
    const int label = labels_.of(peer);
    spread({FailureKind::kPeer, text("rank ", label, " sent a ", error.what()), {label}});
  }
}

void Monitor::hear(int peer, const Audit& audit) {
  std::unique_lock lock(mutex_);
  if (audit.is_question == 0) return auditor_.hear(peer, audit);
  const Audit answer = auditor_.answer(audit);
  lock.unlock();
  post(peer, answer);
}

void Monitor::consult_judge(double elapsed) {
  std::unique_lock lock(mutex_);
  Judge::Ruling ruling = judge_.rule(elapsed, lanes_, transfers_);
  if (pronounced_) ruling.failure = pronounced_;
  if (!ruling.ask.empty()) auditor_.ask_all();
  const Auditor::Ruling audit = auditor_.rule(now());
  if (audit.failure) ruling.failure = audit.failure;
  if (ruling.warning) {
    warning_ = std::move(ruling.warning);
    warned_at_ = now();
  } else if (warning_ && now() > warned_at_ + 20 * kCheckInterval) {
    std::fprintf(stderr, "bucketline: %s\n", warning_->c_str());
    warning_.reset();
  }
  lock.unlock();
  judge_consulted_.notify_all();
  if (ruling.failure) return spread(*ruling.failure);
  for (const int peer : ruling.ask) post_report(peer, Report::Reason::kQuestion);
  for (const auto& [peer, question] : audit.questions) post(peer, question);
}

void Monitor::Connection::flush() {
  if (unsent.empty() || !socket) return;
  const ssize_t count =
      send(socket.get(), unsent.data(), unsent.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (count > 0) unsent.erase(0, static_cast<size_t>(count));
}

void Monitor::post(int peer, const ControlMessage& message) {
  Connection& connection = connections_[peer];
  if (!connection.socket) return;
  connection.unsent += serialize(message);
  connection.flush();
}

// Every rank passes the verdict on before its own caller learns of it. Whoever sees that rank exit
// has therefore already heard the true cause, and does not blame the messenger.
void Monitor::spread(const Failure& failure) {
  if (!has_spread_.exchange(true)) {
    for (int peer = 0; peer < std::ssize(connections_); ++peer) post(peer, failure);
    std::unique_lock lock(mutex_);
    const std::shared_ptr<Relay> relay = relay_;
    lock.unlock();
    if (relay) relay->tell_all(failure);
  }
  fail(failure);
}

void Monitor::post_report(int peer, Report::Reason reason) {
  Report own{reason, {}, transfers_[peer].view(), awaited_peer_.load(std::memory_order_relaxed)};
  for (const LaneStatus& lane : lanes_) own.lanes.push_back(lane.view());
  post(peer, own);
}

}  // namespace bucketline
