#include "cuda/communicator.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <thread>
#include <utility>

#include "cuda/kernels/kernels.h"
#include "cuda/status.h"

namespace bucketline::cuda {
namespace {

constexpr std::chrono::microseconds kDrainNap(100);
constexpr double kSecondsForRelease = 5;

}  // namespace

Communicator::Communicator(const Settings& settings, const nccl::Api& api, Supervisor& supervisor,
                           Exchange exchange, Router::Listener listener)
    : settings_(settings),
      api_(api),
      supervisor_(supervisor),
      exchange_(std::move(exchange)),
      router_(settings, std::move(listener)),
      lanes_(settings.device, settings.lanes),
      watchdog_(settings.device, supervisor, lanes_),
      did_not_fit_(settings.lanes) {}

// Ending NCCL in good order is a collective, which a destructor must not start.
Communicator::~Communicator() {
  close(true, {});
  await_release();
}

void Communicator::require_healthy() {
  if (const auto failure = watchdog_.await_failure()) {
    failure_thrown_ = true;
    throw Error(*failure);
  }
  if (cut_short_) throw Error("the communicator was closed without waiting for its calls");
}

// Whatever breaks a call off here leaves the other ranks waiting, so it fails the communicator.
template <typename Work>
auto Communicator::supervised(Work work) {
  require_healthy();
  try {
    return work();
  } catch (const Error& error) {
    if (!cut_short_) watchdog_.suspect(error.what());
    require_healthy();
    throw;
  } catch (...) {
    watchdog_.suspect("an exception broke off its call on the GPU");
    failure_thrown_ = true;
    throw;
  }
}

void Communicator::check_arguments(const Operation& operation) const {
  operation.call.check(settings_.topology.rank, settings_.topology.size(), settings_.lanes);
  if (operation.call.request.algorithm == Algorithm::kNccl && !settings_.lack_of_nccl.empty()) {
    throw ValueError("algorithm 'nccl' cannot run: " + settings_.lack_of_nccl);
  }
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  require_success(cudaStreamIsCapturing(as_stream(operation.stream), &capture),
                  "inspect the current stream");
  if (capture != cudaStreamCaptureStatusNone) {
    throw ValueError("collectives cannot be captured in a CUDA graph; call them outside it");
  }
}

Exchange Communicator::exchange_on(int lane, const WaitCheck& check) {
  return [this, lane, &check](const std::string& offer) {
    supervisor_.meet(lane, check);
    return exchange_(offer);
  };
}

// It is asked beforehand, since a rank that fails inside NCCL's set-up leaves the others stuck.
bool Communicator::fits_on_all_ranks(int index, const WaitCheck& check) {
  const bool fits = free_memory() >= router_.room_for_lane();
  return std::ranges::count(exchange_on(index, check)(fits ? "fits" : ""), "") == 0;
}

// Returns the lane that serves `index`. Lane 0 can stand in for any, as all calls come in one
// order.
int Communicator::open_lane(int index, const WaitCheck& check) {
  if (lanes_.find(index)) return index;
  if (index != 0 && (did_not_fit_[index] || !fits_on_all_ranks(index, check))) {
    did_not_fit_[index] = true;
    return open_lane(0, check);
  }
  kernels::preload();
  lanes_.add(index, std::make_shared<Lane>(index, settings_, api_, supervisor_));
  return index;
}

void Communicator::submit(std::shared_ptr<Operation> operation, const WaitCheck& check) {
  const std::lock_guard lock(submitting_);
  if (closed_) throw Error("the communicator is closed");
  use_device(settings_.device);
  check_arguments(*operation);
  operation->signature = operation->call.signature();
  operation->signature.on_gpu = 1;
  supervised([&] {
    const Request& request = operation->call.request;
    supervisor_.record(request.lane, operation->signature);
    const int index = operation->serving_lane = open_lane(request.lane, check);
    const std::shared_ptr<Lane> lane = lanes_.find(index);
    lane->backlog().open(operation);
    router_.connect(*lane, request, exchange_on(index, check), check);
    lane->enqueue(*operation, check);
  });
}

void Communicator::wait(const Operation& operation, StreamHandle stream,
                        const WaitCheck& /*check*/) {
  supervised([&] {
    use_device(settings_.device);
    const auto lane = lanes_.find(operation.serving_lane);
    if (lane) lane->backlog().hold(operation.number, as_stream(stream));
  });
}

bool Communicator::is_completed(const Operation& operation) {
  return supervised([&] {
    if (const auto lane = lanes_.find(operation.serving_lane)) lane->poll();
    return operation.state == Operation::State::kDone;
  });
}

bool Communicator::is_busy() const {
  const auto has_backlog = [](const auto& lane) { return !lane->backlog().is_empty(); };
  return std::ranges::any_of(lanes_.in_use(), has_backlog);
}

void Communicator::catch_up(const WaitCheck& check) {
  double checked = now();
  const auto is_drained = [&] {
    if (check && now() - checked > kCheckInterval) {
      check();
      checked = now();
    }
    for (const auto& lane : lanes_.in_use()) lane->poll();
    return !is_busy();
  };
  while (!supervised(is_drained)) std::this_thread::sleep_for(kDrainNap);
  audit();
}

// Of the failures that can come once the device has finished, only this one has spoilt a result.
void Communicator::audit() {
  supervisor_.audit();
  const std::optional<Failure> failure = supervisor_.failure();
  if (failure && failure->kind == FailureKind::kMismatch) require_healthy();
}

void Communicator::close(bool abort, const WaitCheck& check) {
  // This frees a thread that is stuck in submit().
  if (abort && !closed_) {
    cut_short_ = true;
    lanes_.abort();
  }
  const std::lock_guard lock(submitting_);
  if (closed_.exchange(true)) return;
  std::exception_ptr unheard;
  try {
    if (!abort && !failure_thrown_) is_busy() ? catch_up(check) : audit();
  } catch (...) {
    unheard = std::current_exception();
  }
  // After a failure it aborts the lanes before it stops.
  watchdog_.stop();
  lanes_.release(kSecondsForRelease, settings_.timeout);
  if (unheard) std::rethrow_exception(unheard);
}

void Communicator::await_release() {
  lanes_.await_release(kSecondsForRelease);
}

}  // namespace bucketline::cuda
