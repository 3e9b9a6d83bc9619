#include "host/engine.h"

#include <utility>

#include "base/thread.h"
#include "kernels/float_mode.h"

namespace bucketline {

Engine::Engine(const Topology& topology, const Link& link, Mesh& mesh, Monitor& monitor)
    : rank_(topology.rank),
      monitor_(monitor),
      doorbell_(mesh.doorbell),
      awaited_spin_(spin_while_awaited(topology)),
      background_spin_(spin_in_background(topology)) {
  for (auto& channels : mesh.channels) {
    LaneStatus& status = monitor.host_lane(lanes_.size());
    lanes_.push_back(std::make_unique<Lane>(topology, link, std::move(channels), status));
  }
}

void Engine::enqueue(Operation& operation) {
  if (driven_) {
    inbox_.push_back(&operation);
    has_mail_ = true;
    if (asleep_) doorbell_->ring();
  } else {
    collect_inbox();
    lanes_[operation.call.request.lane]->push(operation);
  }
  pending_.store(pending_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
}

// Before the caller hears of a failure, the engine lets go of every tensor.
void Engine::throw_failure(Lock& lock) {
  const std::optional<Failure> failure = monitor_.failure();
  if (!failure) throw Error("the communicator is closed");
  await(lock, nullptr, {});
  throw Error(*failure);
}

void Engine::submit(std::shared_ptr<Operation> operation) {
  Lock lock(mutex_);
  if (closed_ || monitor_.has_failed()) throw_failure(lock);
  if (!background_.joinable()) {
    background_ = start_thread("bucketline", [this] { serve_in_background(); });
  }
  Operation& submitted = *operation;
  submitted.hold = std::move(operation);
  enqueue(submitted);
  const bool needs_driver = !driven_;
  lock.unlock();
  if (needs_driver) work_.notify_one();
}

void Engine::run(Operation& operation, const WaitCheck& check) {
  Lock lock(mutex_);
  if (closed_ || monitor_.has_failed()) throw_failure(lock);
  enqueue(operation);
  await(lock, &operation, check);
  if (operation.state == Operation::State::kFailed) throw_failure(lock);
}

void Engine::wait(const Operation& operation, const WaitCheck& check) {
  Lock lock(mutex_);
  await(lock, &operation, check);
  if (operation.state == Operation::State::kFailed) throw_failure(lock);
}

void Engine::drain(const WaitCheck& check) {
  Lock lock(mutex_);
  closed_ = true;
  await(lock, nullptr, check);
}

void Engine::stop() {
  Lock lock(mutex_);
  closed_ = true;
  if (pending_ != 0) {
    monitor_.fail({FailureKind::kPeer,
                   text("rank ", rank_, " closed its communicator in the middle of a collective"),
                   {rank_}});
  }
  await(lock, nullptr, {});
  turn_or_result_.wait(lock, [this] { return !driven_; });
  stopping_ = true;
  lanes_.clear();
  lock.unlock();
  work_.notify_one();
  if (background_.joinable()) background_.join();
}

bool Engine::has_ended(const Operation* awaited) const {
  return awaited != nullptr ? !awaited->is_pending() : pending_ == 0;
}

void Engine::await(Lock& lock, const Operation* awaited, const WaitCheck& check) {
  double checked_at = 0;
  while (!has_ended(awaited)) {
    if (driven_) {
      ++waiters_;
      turn_or_result_.wait_for(lock, std::chrono::duration<double>(kCheckInterval));
      --waiters_;
    } else {
      take_turn(lock, awaited, false);
    }
    if (!check || has_ended(awaited) || now() - checked_at < kCheckInterval / 2) continue;
    // Not as the driver, and without the lock: a signal handler may use the communicator.
    lock.unlock();
    try {
      check();
    } catch (...) {
      monitor_.fail({FailureKind::kPeer, text("rank ", rank_, " was interrupted"), {rank_}});
      lock.lock();
      await(lock, nullptr, {});
      throw;
    }
    checked_at = now();
    lock.lock();
  }
}

void Engine::take_turn(Lock& lock, const Operation* awaited, bool in_background) {
  driven_ = true;
  lock.unlock();
  try {
    drive(awaited, in_background);
  } catch (const std::exception& error) {
    monitor_.fail({FailureKind::kPeer, text("rank ", rank_, " failed: ", error.what()), {rank_}});
  }
  lock.lock();
  driven_ = false;
  if (waiters_ != 0 || closed_) turn_or_result_.notify_all();
  if (pending_ != 0) work_.notify_one();
}

void Engine::serve_in_background() {
  Lock lock(mutex_);
  while (true) {
    work_.wait(lock, [this] { return stopping_ || (pending_ != 0 && !driven_); });
    if (stopping_) return;
    take_turn(lock, nullptr, true);
  }
}

// Returns once the awaited operation has ended, or for a waiter when its check is due.
void Engine::drive(const Operation* awaited, bool in_background) {
  const StandardFloatMode float_mode;
  double began_at = 0;
  idler_.note_movement();
  for (bool is_first = true; !has_ended(awaited); is_first = false) {
    const bool moved = pass();
    const bool is_awaited = !in_background || waiters_.load(std::memory_order_relaxed) != 0;
    const Spin& spin = is_awaited ? awaited_spin_ : background_spin_;
    if (moved) idler_.note_movement();
    // A small collective is over before the clock is read at all.
    if (moved ? is_first || has_ended(awaited) : idler_.pause(spin)) continue;

    const double time = now();
    if (began_at == 0) began_at = time;
    if (!in_background && time - began_at >= kCheckInterval) return;
    if (!moved && !idler_.linger(spin, time)) sleep();
  }
}

// True if anything moved.
bool Engine::pass() {
  if (has_mail_) {
    const Lock lock(mutex_);
    collect_inbox();
  }
  bool moved = false;
  for (const auto& lane : lanes_) {
    while (monitor_.has_failed() && !lane->is_idle()) {
      retire(lane->pop(), Operation::State::kFailed);
      moved = true;
    }
    if (lane->is_idle()) continue;
    try {
      const Progress progress = lane->advance();
      if (progress == Progress::kFinished) retire(lane->pop(), Operation::State::kDone);
      moved |= progress != Progress::kNone;
    } catch (const ChannelFault& fault) {
      monitor_.suspect(fault.peer, fault.what());
    }
  }
  return moved;
}

void Engine::sleep() {
  watched_.assign(1, {doorbell_->get(), POLLIN, 0});
  for (const auto& lane : lanes_) lane->arm(watched_);
  asleep_ = true;
  // Whatever came before the peers could see that this rank sleeps rings no bell.
  if (pass()) {
    idler_.note_movement();
  } else {
    poll(watched_.data(), watched_.size(), static_cast<int>(kCheckInterval * 1000));
    if (watched_.front().revents != 0) doorbell_->silence();
  }
  asleep_ = false;
  for (const auto& lane : lanes_) lane->disarm();
}

void Engine::collect_inbox() {
  if (inbox_.empty()) return;
  for (Operation* operation : inbox_) lanes_[operation->call.request.lane]->push(*operation);
  inbox_.clear();
  has_mail_ = false;
}

void Engine::retire(Operation& operation, Operation::State state) {
  const std::shared_ptr<Operation> hold = std::move(operation.hold);
  Lock lock(mutex_);
  operation.state.store(state, std::memory_order_release);
  pending_.store(pending_.load(std::memory_order_relaxed) - 1, std::memory_order_relaxed);
  const bool is_awaited = waiters_ != 0;
  lock.unlock();
  if (is_awaited) turn_or_result_.notify_all();
}

}  // namespace bucketline
