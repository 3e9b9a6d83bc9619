#include "cuda/lanes.h"

#include <chrono>
#include <utility>

#include "base/error.h"
#include "base/thread.h"

namespace bucketline::cuda {
namespace {

// Unlike std::async's, this future does not wait for the work when it is dropped.
template <typename Work>
std::future<void> in_background(int device, Work work) {
  auto task =
      std::make_shared<std::packaged_task<void()>>([device, own = std::move(work)]() mutable {
        // What the work owns must be gone before its future is ready.
        Work last_owner = std::move(own);
        cudaSetDevice(device);
        last_owner();
      });
  std::future<void> done = task->get_future();
  try {
    start_thread("bucketline-end", [task] { (*task)(); }).detach();
  } catch (const Error&) {
    // With no thread to be had, blocking is better than leaving kernels stuck.
    (*task)();
  }
  return done;
}

}  // namespace

std::shared_ptr<Lane> Lanes::find(int index) const {
  const std::lock_guard lock(mutex_);
  return lanes_[index];
}

std::vector<std::shared_ptr<Lane>> Lanes::in_use() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Lane>> lanes = lanes_;
  std::erase(lanes, nullptr);
  return lanes;
}

void Lanes::add(int index, std::shared_ptr<Lane> lane) {
  const std::lock_guard lock(mutex_);
  if (aborted_) throw Error("the lanes were aborted");
  lanes_[index] = std::move(lane);
}

// An abort waits for the device, where another lane's kernel may be stuck until its own abort. So
// each has a thread.
void Lanes::abort() {
  const std::lock_guard lock(mutex_);
  if (std::exchange(aborted_, true)) return;
  for (const std::shared_ptr<Lane>& lane : lanes_) {
    if (lane)
      aborts_.push_back(in_background(device_, [own = lane] { own->connection().abort(); }));
  }
}

bool Lanes::release(double patience, double timeout) {
  std::unique_lock lock(mutex_);
  auto lanes = std::exchange(lanes_, std::vector<std::shared_ptr<Lane>>(lanes_.size()));
  std::erase(lanes, nullptr);
  if (lanes.empty()) return true;
  auto end = [lanes = std::move(lanes), aborts = std::move(aborts_), deadline = now() + timeout] {
    for (const std::future<void>& abort : aborts) abort.wait();
    for (const std::shared_ptr<Lane>& lane : lanes) {
      lane->synchronize();
      lane->connection().finish(deadline);
    }
  };
  lock.unlock();
  const std::future<void> done = in_background(device_, std::move(end));
  return done.wait_for(std::chrono::duration<double>(patience)) == std::future_status::ready;
}

}  // namespace bucketline::cuda
