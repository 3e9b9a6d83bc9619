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
#include "transport/tcp/reachability.h"

namespace bucketline {
namespace {

// Seconds that a goodbye may take. A peer's host may be gone for good, above all after a failure.
constexpr double kLongestGoodbye = 30;
constexpr double kLongestGoodbyeAfterFailure = 1;

}  // namespace

Monitor::Monitor(int rank, std::vector<std::string> hostnames, Labels labels,
                 std::vector<Descriptor> connections, int lanes, Timeouts timeouts,
                 std::function<void()> on_failure, std::vector<int> hosts)
    : rank_(rank),
      labels_(std::move(labels)),
      lanes_(2 * static_cast<size_t>(lanes)),
      transfers_(connections.size()),
      on_failure_(std::move(on_failure)),
      judge_(rank, std::move(hostnames), lanes_.size(), timeouts, labels_, std::move(hosts)),
      auditor_(rank, static_cast<int>(connections.size()), labels_) {
  const auto world_size = static_cast<int>(connections.size());
  const MessageParser parser(world_size, lanes_.size(), !labels_.are_the_groups_own());
  for (Descriptor& socket : connections) connections_.push_back({std::move(socket), parser, {}});
  thread_ = start_thread("bucketline-ctl", [this] {
    try {
      run();
    } catch (const std::exception& error) {
      blame_self(text("failed: ", error.what()), FailureKind::kOther);
      connections_.clear();
    }
  });
}

std::optional<Failure> Monitor::failure() const {
  return has_failed() ? failure_ : std::nullopt;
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

void Monitor::announce(const Failure& failure) {
  const std::lock_guard lock(mutex_);
  if (!announced_) announced_ = failure;
  doorbell_.ring();
}

void Monitor::withdraw(const Failure& failure) {
  if (has_failed()) return;
  has_spread_ = has_withdrawn_ = true;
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
  relay->join(this, [this](Relay::News news, const Failure& failure) { hear(news, failure); });
  const std::lock_guard lock(mutex_);
  relay_ = std::move(relay);
}

void Monitor::note_raised() {
  const std::optional<Failure> own = failure();
  if (!own || own->kind != FailureKind::kPeer || was_raised_.exchange(true)) return;
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Relay> relay = relay_;
  lock.unlock();
  if (relay) relay->tell_all(Relay::News::kRaised, *own);
}

void Monitor::hear(Relay::News news, const Failure& failure) {
  const std::lock_guard lock(mutex_);
  if (news == Relay::News::kVerdict) {
    judge_.hear_relayed(failure);
  } else if (!has_failed()) {
    causes_.note_raised(failure);
    for (int peer = 0; peer < std::ssize(transfers_); ++peer) {
      unposted_causes_.emplace_back(peer, Cause{calls_with(peer, true), failure});
    }
  }
  doorbell_.ring();
}

void Monitor::await_rulings(std::unique_lock<std::mutex>& lock,
                            const std::function<bool()>& is_over) {
  doorbell_.ring();
  while (!has_failed() && !closing_ && !is_over()) {
    judge_consulted_.wait_for(lock, std::chrono::duration<double>(kCheckInterval));
  }
}

Failure Monitor::explain_delay(size_t lane) {
  std::unique_lock lock(mutex_);
  const double deadline = judge_.inquire();
  await_rulings(lock, [&] { return judge_.has_answers_or_is_past(deadline); });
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
  const double deadline = judge_.time() + 4 * kAnswerWithin;
  await_rulings(lock, [&] { return auditor_.is_settled() || judge_.time() >= deadline; });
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

void Monitor::close(const WaitCheck& check) {
  if (!thread_.joinable()) return;
  closing_ = true;
  doorbell_.ring();
  thread_.join();
  if (relay_) relay_->leave(this);
  deliver_goodbyes(check);
}

// If a question reaches a closed socket, the kernel resets the connection and drops a goodbye that
// an outage has held up. The peer would then take this rank for dead.
void Monitor::deliver_goodbyes(const WaitCheck& check) {
  std::vector<Connection> open = std::move(connections_);
  std::unique_lock lock(mutex_);
  const bool is_orderly = !has_failed() || has_withdrawn_;
  const double limit = is_orderly ? kLongestGoodbye : kLongestGoodbyeAfterFailure;
  const double deadline = now() + std::min(limit, judge_.timeout());
  lock.unlock();
  const auto is_through = [](Connection& connection) {
    std::array<char, 4096> ignored{};
    if (!connection.socket || !connection.receive(ignored)) return true;
    connection.flush();
    if (!connection.unsent.empty()) return false;
    // A running peer answers this by closing, which is sooner than a delayed acknowledgement.
    shutdown(connection.socket.get(), SHUT_WR);
    return is_acknowledged(connection.socket);
  };
  for (int pause_ms = 1; now() < deadline; pause_ms = std::min(2 * pause_ms, 50)) {
    std::vector<pollfd> watched;
    for (Connection& connection : open) {
      if (is_through(connection)) connection.socket = {};
      if (connection.socket) watched.push_back({connection.socket.get(), POLLIN, 0});
    }
    if (watched.empty()) return;
    if (poll(watched.data(), watched.size(), pause_ms) <= 0 && check) check();
  }
}

void Monitor::run() {
  double before = now();
  for (bool last = false; !last;) {
    exchange_messages();
    last = closing_;
    const double time = now();
    if (!has_failed() && !last) consult_judge(time - std::exchange(before, time));
    // First, so that the others can trace back a verdict in which this rank blames itself.
    const std::optional<Failure> own = failure();
    post_causes();
    if (own) spread(*own);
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
  const std::optional<size_t> count = connection.receive(bytes);
  if (!count) {
    connection.socket = {};
    const std::lock_guard lock(mutex_);
    judge_.lose(peer, connection.is_unreachable);
    auditor_.lose(peer);
    return;
  }
  connection.parser.feed({bytes.data(), *count});
  try {
    while (const auto message = connection.parser.next()) {
      if (const auto* heard = std::get_if<Report>(&*message)) {
        if (heard->reason == Report::Reason::kQuestion) post_report(peer, Report::Reason::kAnswer);
        const std::lock_guard lock(mutex_);
        judge_.hear(peer, *heard);
      } else if (const auto* audit = std::get_if<Audit>(&*message)) {
        hear(peer, *audit);
      } else if (const auto* cause = std::get_if<Cause>(&*message)) {
        const std::lock_guard lock(mutex_);
        causes_.hear(labels_.of(peer), *cause, now());
      } else if (!has_failed()) {
        spread(trace_back(std::get<Failure>(*message)));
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
  probe_silent_peers();
  Judge::Ruling ruling = judge_.rule(elapsed, lanes_, transfers_);
  if (announced_) ruling.failure = announced_;
  if (!ruling.ask.empty()) auditor_.ask_all();
  const Auditor::Ruling audit = auditor_.rule(judge_.time());
  if (audit.failure) ruling.failure = audit.failure;
  if (ruling.warning) {
    warning_ = std::move(ruling.warning);
    warned_at_ = judge_.time();
  } else if (warning_ && judge_.time() > warned_at_ + 20 * kCheckInterval) {
    std::fprintf(stderr, "bucketline: %s\n", warning_->c_str());
    warning_.reset();
  }
  lock.unlock();
  judge_consulted_.notify_all();
  if (ruling.failure) return spread(trace_back(*ruling.failure));
  for (const int peer : ruling.ask) post_report(peer, Report::Reason::kQuestion);
  for (const auto& [peer, question] : audit.questions) post(peer, question);
}

void Monitor::probe_silent_peers() {
  const Descriptor* unacknowledged = nullptr;
  for (const int peer : judge_.overdue()) {
    const Descriptor& socket = connections_[peer].socket;
    if (!socket) continue;
    if (is_acknowledged(socket)) {
      judge_.note_acknowledged(peer);
    } else {
      unacknowledged = &socket;
    }
  }
  if (unacknowledged != nullptr) judge_.note_own_link(is_link_down(*unacknowledged));
}

// Collectives, and transfers with this peer. Both ranks count alike.
uint64_t Monitor::calls_with(int peer, bool counts_unfinished) const {
  const auto count = [&](const LaneStatus& status) {
    const LaneView view = status.view();
    return view.finished() + (counts_unfinished && view.is_active() ? 1 : 0);
  };
  uint64_t calls = count(transfers_[peer]);
  for (const LaneStatus& lane : lanes_) calls += count(lane);
  return calls;
}

Failure Monitor::trace_back(const Failure& verdict) const {
  const std::lock_guard lock(mutex_);
  return causes_.trace_back(verdict, now(), [this](int label) {
    int peer = 0;
    while (labels_.of(peer) != label) ++peer;
    return calls_with(peer, false);
  });
}

void Monitor::post_causes() {
  std::unique_lock lock(mutex_);
  const auto causes = std::exchange(unposted_causes_, {});
  lock.unlock();
  for (const auto& [peer, cause] : causes) post(peer, cause);
}

std::optional<size_t> Monitor::Connection::receive(std::span<char> bytes) {
  const ssize_t count = recv(socket.get(), bytes.data(), bytes.size(), MSG_DONTWAIT);
  if (count > 0) return count;
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  is_unreachable |= count < 0 && means_unreachable(errno);
  return std::nullopt;
}

void Monitor::Connection::flush() {
  if (unsent.empty() || !socket) return;
  const ssize_t count =
      send(socket.get(), unsent.data(), unsent.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (count > 0) unsent.erase(0, static_cast<size_t>(count));
  is_unreachable |= count < 0 && means_unreachable(errno);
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
    if (relay) relay->tell_all(Relay::News::kVerdict, failure);
  }
  fail(failure);
}

void Monitor::post_report(int peer, Report::Reason reason) {
  Report own{reason, {}, transfers_[peer].view(), awaited_peer_.load(std::memory_order_relaxed)};
  for (const LaneStatus& lane : lanes_) own.lanes.push_back(lane.view());
  post(peer, own);
}

}  // namespace bucketline
