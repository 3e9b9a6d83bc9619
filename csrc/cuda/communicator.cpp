#include "cuda/communicator.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <thread>
#include <utility>

#include "call/personalized.h"
#include "cuda/kernels/kernels.h"
#include "cuda/status.h"

namespace bucketline::cuda {
namespace {

constexpr std::chrono::microseconds kDrainNap(100);
constexpr double kSecondsForRelease = 5;

}  // namespace

Communicator::Communicator(const Settings& settings, const nccl::Api& api, Supervisor& supervisor,
                           Proxy& proxy, Exchange exchange, Router::Listener listener, Warn warn)
    : settings_(settings),
      api_(api),
      supervisor_(supervisor),
      proxy_(proxy),
      exchange_(std::move(exchange)),
      warn_(std::move(warn)),
      device_(settings.device),
      router_(settings, std::move(listener)),
      lanes_(settings.device, settings.lanes),
      watchdog_(settings.device, supervisor, lanes_),
      is_left_out_(settings.lanes) {}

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

bool Communicator::is_staged(const Call& call) const {
  return settings_.over_tcp || !has_kernels(call);
}

void Communicator::check_arguments(Operation& operation) const {
  Call& call = operation.call;
  const Topology& topology = settings_.topology;
  call.check(topology.rank, topology.size());
  if (is_personalized(call.request.collective)) settle_sizes(call, topology.rank, topology.size());
  if (call.request.algorithm == Algorithm::kNccl) {
    std::string obstacle = settings_.lack_of_nccl;
    if (!has_kernels(call)) obstacle = "NCCL has no such reduction";
    if (settings_.over_tcp) obstacle = "gpu_network is 'tcp'";
    if (!obstacle.empty()) throw ValueError("algorithm 'nccl' cannot run: " + obstacle);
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

// Returns the lane that serves `index`. Lane 0 can stand in for any, as all calls come in one
// order.
int Communicator::open_lane(int index, const WaitCheck& check) {
  if (lanes_.find(index)) return index;
  if (index != 0 && !is_left_out_[index]) {
    const std::string obstacle = router_.obstacle_to_another_lane(exchange_on(index, check));
    is_left_out_[index] = !obstacle.empty();
    if (is_left_out_[index])
      warn_(text("lane ", index, " ", obstacle, ", so its calls run on lane 0"));
  }
  if (is_left_out_[index]) return open_lane(0, check);
  kernels::preload();
  lanes_.add(index, std::make_shared<Lane>(index, settings_, api_, supervisor_));
  return index;
}

void Communicator::reduce_in_place(size_t fuses_below) {
  const std::lock_guard lock(submitting_);
  fuses_below_ = fuses_below;
}

bool Communicator::stays_in_place(const Call& call) const {
  const std::vector<Span>& tensors = call.output.spans();
  const Request& request = call.request;
  return fuses_below_ && request.collective == Collective::kAllReduce &&
         request.half == Half::kBoth && std::ranges::all_of(tensors, &Span::is_contiguous) &&
         (tensors.size() < 2 || call.bytes() / tensors.size() >= *fuses_below_);
}

void Communicator::submit(std::shared_ptr<Operation> operation, const WaitCheck& check) {
  const std::lock_guard lock(submitting_);
  if (closed_) throw Error("the communicator is closed");
  const DeviceSwitch::Scope device(device_);
  check_arguments(*operation);
  operation->signature = operation->call.signature();
  operation->signature.on_gpu = 1;
  const bool in_place = !is_staged(operation->call) && stays_in_place(operation->call);
  for (const Span& tensor : operation->call.output.spans()) {
    if (in_place) operation->signature.cuts = mix(operation->signature.cuts, tensor.bytes);
  }
  supervised([&] {
    const Request& request = operation->call.request;
    supervisor_.record(request.lane, operation->signature);
    const int index = operation->serving_lane = open_lane(request.lane, check);
    const std::shared_ptr<Lane> lane = lanes_.find(index);
    lane->backlog().open(operation);
    if (has_kernels(operation->call))
      router_.connect(*lane, request, exchange_on(index, check), check);
    is_staged(operation->call) ? lane->enqueue_staged(*operation, proxy_, check)
                               : lane->enqueue(*operation, in_place, check);
  });
}

void Communicator::wait(const Operation& operation, StreamHandle stream,
                        const WaitCheck& /*check*/) {
  supervised([&] {
    const DeviceSwitch::Scope device(device_);
    const auto lane = lanes_.find(operation.serving_lane);
    if (lane) lane->backlog().hold(operation.number, as_stream(stream));
  });
}

bool Communicator::is_completed(const Operation& operation) {
  return supervised([&] {
    const DeviceSwitch::Scope device(device_);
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
    const DeviceSwitch::Scope device(device_);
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
