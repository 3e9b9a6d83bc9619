#include "cuda/lanes.h"

#include <chrono>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/thread.h"

namespace bucketline::cuda {
namespace {

// An aborted kernel can let its peers' kernels finish on garbage, so the news of the failure must
// reach those ranks first.
constexpr std::chrono::milliseconds kHeadStartForVerdict(50);
constexpr std::chrono::milliseconds kBetweenStores(1);

void wait_at_most(const std::future<void>& future, double seconds) {
  future.wait_for(std::chrono::duration<double>(seconds));
}

// Unlike std::async's, this future does not wait for the work when it is dropped.
template <typename Work>
std::future<void> in_background(Work work) {
  auto task = std::make_shared<std::packaged_task<void()>>([own = std::move(work)]() mutable {
    // What the work owns must be gone before its future is ready.
    Work last_owner = std::move(own);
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

// CUDA may block any call while a stream waits, so the thread that ends the waits makes none.
std::future<void> start_abort(const std::shared_ptr<Lane>& lane) {
  return in_background([own = lane] {
    std::this_thread::sleep_for(kHeadStartForVerdict);
    const auto end_waits = [&] {
      if (const auto peers = own->peers()) peers->end_waits();
    };
    end_waits();
    const std::future<void> aborted = in_background([same = own] { same->abort(); });
    while (aborted.wait_for(kBetweenStores) != std::future_status::ready) end_waits();
  });
}

// Every rank lets go of the others' memory before it waits for anything of theirs.
void disconnect(const std::vector<std::shared_ptr<Lane>>& lanes, double deadline) {
  for (const std::shared_ptr<Lane>& lane : lanes) {
    if (const auto peers = lane->peers()) peers->arena().give_back();
  }
  for (const std::shared_ptr<Lane>& lane : lanes) lane->connection().finish(deadline);
  for (const std::shared_ptr<Lane>& lane : lanes) {
    if (const auto peers = lane->peers()) peers->arena().await_return();
  }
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
    if (!lane) continue;
    aborts_.push_back(start_abort(lane));
  }
}

void Lanes::release(double patience, double timeout) {
  std::unique_lock lock(mutex_);
  auto lanes = std::exchange(lanes_, std::vector<std::shared_ptr<Lane>>(lanes_.size()));
  std::erase(lanes, nullptr);
  if (lanes.empty()) return;
  std::promise<void> quieting;
  const std::future<void> quiet = quieting.get_future();
  released_ =
      in_background([device = device_, lanes = std::move(lanes), aborts = std::move(aborts_),
                     quieting = std::move(quieting), deadline = now() + timeout]() mutable {
        for (const std::future<void>& abort : aborts) abort.wait();
        cudaSetDevice(device);
        for (const std::shared_ptr<Lane>& lane : lanes) lane->synchronize();
        quieting.set_value();
        disconnect(lanes, deadline);
      });
  lock.unlock();
  wait_at_most(quiet, patience);
}

void Lanes::await_release(double patience) {
  std::unique_lock lock(mutex_);
  const std::future<void> released = std::move(released_);
  lock.unlock();
  if (released.valid()) wait_at_most(released, patience);
}

}  // namespace bucketline::cuda
