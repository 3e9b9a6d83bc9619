#include "cuda/supervision/backlog.h"

#include <utility>

namespace bucketline::cuda {
namespace {

// More than a training step has in flight, so that the ring seldom has to grow.
constexpr size_t kFirstEntries = 256;

}  // namespace

Backlog::Backlog(Supervisor& supervisor, int lane)
    : supervisor_(supervisor), lane_(lane), ring_(kFirstEntries) {}

void Backlog::open(std::shared_ptr<Operation> operation) {
  const std::lock_guard lock(mutex_);
  if (opened_ - finished_ == ring_.size()) grow();
  if (opened_ == finished_) supervisor_.device_started(lane_, operation->signature);
  operation->number = opened_;
  entry(opened_++).operation = std::move(operation);
}

void Backlog::seal(cudaStream_t stream) {
  const std::lock_guard lock(mutex_);
  entry(sealed_).end.record(stream);
  ++sealed_;
}

void Backlog::hold(uint64_t number, cudaStream_t stream) {
  const std::lock_guard lock(mutex_);
  if (number >= finished_) entry(number).end.hold(stream);
}

void Backlog::update() {
  const std::lock_guard lock(mutex_);
  while (finished_ < sealed_ && entry(finished_).end.is_reached()) {
    // An abort also ends a call, but only ever follows a failure.
    if (supervisor_.failure()) return;
    supervisor_.device_finished(lane_);
    retire_oldest(Operation::State::kDone);
    if (finished_ < opened_)
      supervisor_.device_started(lane_, entry(finished_).operation->signature);
  }
}

void Backlog::abandon() {
  const std::lock_guard lock(mutex_);
  while (finished_ < opened_) retire_oldest(Operation::State::kFailed);
}

void Backlog::retire_oldest(Operation::State state) {
  std::exchange(entry(finished_).operation, nullptr)->state.store(state, std::memory_order_release);
  ++finished_;
}

void Backlog::grow() {
  std::vector<Entry> larger(2 * ring_.size());
  for (uint64_t number = finished_; number < opened_; ++number) {
    std::swap(larger[number % larger.size()], entry(number));
  }
  ring_ = std::move(larger);
}

}  // namespace bucketline::cuda
