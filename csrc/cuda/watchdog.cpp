#include "cuda/watchdog.h"

#include <chrono>

#include "base/thread.h"
#include "cuda/status.h"

namespace bucketline::cuda {
namespace {

constexpr std::chrono::milliseconds kInterval(10);
// A supervisor that has been closed gives no verdict.
constexpr double kSecondsForVerdict = 3;

// Otherwise asking about an event would break a graph capture on another thread.
void ignore_graph_captures() {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  require_success(cudaThreadExchangeStreamCaptureMode(&mode), "set the watchdog's capture mode");
}

}  // namespace

Watchdog::Watchdog(int device, Supervisor& supervisor, Lanes& lanes)
    : supervisor_(supervisor),
      lanes_(lanes),
      thread_(start_thread("bucketline-gpu", [this, device] { run(device); })) {}

void Watchdog::suspect(const std::string& symptom) {
  const std::lock_guard lock(mutex_);
  if (suspicion_) return;
  suspicion_ = {symptom, now()};
  supervisor_.suspect(symptom);
}

std::optional<Failure> Watchdog::await_failure() {
  while (true) {
    if (auto failure = supervisor_.failure()) return failure;
    {
      const std::lock_guard lock(mutex_);
      if (!suspicion_) return std::nullopt;
      if (now() > suspicion_->since + kSecondsForVerdict) {
        return Failure{FailureKind::kOther, suspicion_->symptom, {}};
      }
    }
    std::this_thread::sleep_for(kInterval);
  }
}

void Watchdog::stop() {
  if (!thread_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    stopped_ = true;
  }
  stopping_.notify_one();
  thread_.join();
}

bool Watchdog::sleep_unless_stopped() {
  std::unique_lock lock(mutex_);
  return !stopping_.wait_for(lock, kInterval, [this] { return stopped_; });
}

// The abort comes only after the failure is on record. Work behind an aborted call sees garbage, so
// by then every way of asking must throw.
void Watchdog::run(int device) {
  try {
    use_device(device);
    ignore_graph_captures();
    while (!await_failure()) {
      for (const std::shared_ptr<Lane>& lane : lanes_.in_use()) lane->poll();
      if (!sleep_unless_stopped()) return;
    }
  } catch (const std::exception& error) {
    suspect(error.what());
    await_failure();
  }
  lanes_.abort();
}

}  // namespace bucketline::cuda
