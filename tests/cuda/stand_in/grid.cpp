#include "grid.h"

#include <ucontext.h>

#include <array>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <utility>
#include <vector>

#include "machine.h"

namespace bucketline::stand_in {
namespace {

constexpr unsigned kWarpThreads = 32;
constexpr size_t kStackBytes = size_t{64} << 10U;

// Nothing can be thrown across a fiber.
void require(bool condition, const char* message) {
  if (condition) return;
  std::fprintf(stderr, "stand-in: %s\n", message);
  std::abort();
}

// Each thread runs up to its next exchange, and then hands over to the next thread.
class Warp {
 public:
  // Returns whether the threads exchanged anything.
  bool run(unsigned first_thread, const std::function<void()>& body) {
    body_ = &body;
    first_thread_ = first_thread;
    exchanges_ = {};
    ended_ = 0;
    for (unsigned lane = 0; lane < kWarpThreads; ++lane) {
      ucontext_t& fiber = fibers_[lane];
      getcontext(&fiber);
      fiber.uc_stack = {&stacks_[lane * kStackBytes], 0, kStackBytes};
      fiber.uc_link = &fibers_[lane + 1];
      makecontext(&fiber, [] { instance().enter(); }, 0);
    }
    lane_ = 0;
    swapcontext(&fibers_.back(), &fibers_.front());
    body_ = nullptr;
    return exchanges_[0] > 0;
  }

  unsigned swap(unsigned value, int gap) {
    require(body_ != nullptr && ended_ == 0, "part of a warp missed a shuffle");
    const unsigned lane = lane_;
    auto& values = values_[exchanges_[lane]++ % 2];
    values[lane] = value;
    lane_ = (lane + 1) % kWarpThreads;
    swapcontext(&fibers_[lane], &fibers_[lane_]);
    threadIdx.x = first_thread_ + lane;
    return values[lane ^ static_cast<unsigned>(gap)];
  }

  static Warp& instance() {
    static auto* const warp = new Warp;
    return *warp;
  }

 private:
  void enter() {
    threadIdx.x = first_thread_ + lane_;
    (*body_)();
    require(lane_ == ended_++, "part of a warp missed a shuffle");
    ++lane_;
  }

  std::vector<std::byte> stacks_ = std::vector<std::byte>(kWarpThreads * kStackBytes);
  std::array<ucontext_t, kWarpThreads + 1> fibers_{};  // the last is the caller
  const std::function<void()>* body_ = nullptr;
  unsigned first_thread_ = 0;
  unsigned lane_ = 0;
  unsigned ended_ = 0;
  std::array<unsigned, kWarpThreads> exchanges_{};
  // A thread may be one exchange ahead of those that have yet to read its last value.
  std::array<std::array<unsigned, kWarpThreads>, 2> values_{};
};

// Fibers are slow, so a launch uses them only if its first warp turns out to need them.
void run_grid(size_t blocks, unsigned threads, const std::function<void()>& thread) {
  const size_t skipped = blocks - std::min(blocks, machine().policy.last_blocks);
  bool needs_fibers = true;
  for (size_t block = skipped; block < blocks; ++block) {
    blockIdx.x = static_cast<unsigned>(block);
    for (unsigned first = 0; first < threads; first += kWarpThreads) {
      if (needs_fibers) {
        const bool exchanged = Warp::instance().run(first, thread);
        needs_fibers = exchanged || block != skipped || first != 0;
        continue;
      }
      for (threadIdx.x = first; threadIdx.x < first + kWarpThreads; ++threadIdx.x) thread();
    }
  }
}

}  // namespace

cudaError_t load_kernel(const void* kernel) {
  auto lock = machine().enter();
  if (!machine().current().loaded_kernels.insert(kernel).second) return cudaSuccess;
  return machine().hold_context(lock) ? cudaSuccess : cudaErrorUnknown;
}

cudaError_t launch_grid(const void* kernel, size_t blocks, unsigned threads, cudaStream_t stream,
                        std::function<void()> thread) {
  const auto lock = machine().enter();
  if (machine().fails()) return cudaErrorLaunchFailure;
  Device& device = machine().current();
  if (!device.loaded_kernels.contains(kernel)) machine().fault("a kernel was not loaded at set-up");
  if (blocks == 0 || blocks > INT_MAX) machine().fault("a launch has no blocks, or too many");
  ++device.tally.launches;
  machine().enqueue_action(
      stream, "a kernel", [&device, blocks, threads, body = std::move(thread)] {
        device.tally.overlapped_launches += device.groups_under_way > 0 ? 1 : 0;
        run_grid(blocks, threads, body);
      });
  return cudaSuccess;
}

unsigned swap_in_warp(unsigned members, unsigned value, int gap) {
  require(members == UINT_MAX, "only whole warps can shuffle");
  return Warp::instance().swap(value, gap);
}

}  // namespace bucketline::stand_in
