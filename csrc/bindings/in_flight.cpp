#include "bindings/in_flight.h"

#include <algorithm>
#include <utility>

namespace bucketline::bindings {

// What is left belongs to a device that never answered. Leaking is better than letting a late
// kernel write into another tensor.
InFlight::~InFlight() {
  release_finished();
  for (const auto& queue : queues_) {
    for (const auto& operation : queue) {
      operation->tensors.release();
      if (operation->copies) operation->copies->leak();
    }
  }
}

void InFlight::add(std::shared_ptr<TensorOperation> operation) {
  const size_t index = 2 * operation->call.request.lane + (operation->device != kHostDevice);
  (is_transfer(operation->call.request.collective) ? transfers_ : queues_[index])
      .push_back(std::move(operation));
  ++count_;
}

void InFlight::release_finished() {
  if (count_ == 0) return;
  for (auto& queue : queues_) {
    while (!queue.empty() && !queue.front()->is_pending()) release_oldest(queue);
  }
  // Each call looks at only a few pending ones, or thousands of them would make every call slow.
  constexpr size_t kMostLooks = 16;
  for (size_t looks = 0; looks < std::min(kMostLooks, transfers_.size());) {
    if (!transfers_.front()->is_pending()) {
      release_oldest(transfers_);
      continue;
    }
    transfers_.push_back(std::move(transfers_.front()));
    transfers_.pop_front();
    ++looks;
  }
}

std::vector<std::shared_ptr<TensorOperation>> InFlight::newest_collectives() const {
  std::vector<std::shared_ptr<TensorOperation>> newest;
  for (const auto& queue : queues_) {
    if (!queue.empty()) newest.push_back(queue.back());
  }
  return newest;
}

void InFlight::release_oldest(std::deque<std::shared_ptr<TensorOperation>>& queue) {
  // Freeing a tensor can run any Python code, so the queue is put in order first.
  const std::shared_ptr<TensorOperation> operation = std::move(queue.front());
  const pybind11::object finished = std::move(operation->tensors);
  queue.pop_front();
  --count_;
  if (!operation->copies) return;
  try {
    if (operation->state == Operation::State::kDone) operation->copies->write_back();
  } catch (pybind11::error_already_set& error) {
    error.discard_as_unraisable("copying a call's results to its tensors");
  }
  const std::shared_ptr<TensorCopies> copies = std::move(operation->copies);
}

}  // namespace bucketline::bindings
