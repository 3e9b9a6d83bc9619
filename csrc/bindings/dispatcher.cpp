#include "bindings/dispatcher.h"

#include <chrono>
#include <exception>
#include <thread>
#include <tuple>

#include "bindings/scopes.h"
#include "host/exchange.h"
#include "schedule/halves.h"

namespace py = pybind11;

namespace bucketline::bindings {
namespace {

void check_signals() {
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

void warn(const std::string& message) {
  py::module_::import("logging").attr("getLogger")("bucketline").attr("warning")("%s", message);
}

void write_back(const TensorOperation& operation) {
  // Another thread may take them from the operation meanwhile.
  if (const std::shared_ptr<TensorCopies> copies = operation.copies) copies->write_back();
}

}  // namespace

Dispatcher::Dispatcher(const Endpoint& endpoint, const Roster& roster, Processors processors,
                       Timeouts timeouts, const py::function& during_set_up)
    : in_flight_(roster.lanes) {
  const WithoutGil unlocked;
  host_ = std::make_unique<Communicator>(endpoint, roster, processors, timeouts, [&] {
    const WithGil locked;
    check_signals();
    during_set_up();
  });
}

Dispatcher::~Dispatcher() {
  // In a forked child the threads to join do not exist, and the mutexes may be held for good.
  if (!is_forked_copy()) return;
  std::ignore = host_.release();
  gpu_owner_.release();
}

void Dispatcher::refuse_forked_use() const {
  if (!is_forked_copy()) return;
  throw Error("this communicator belongs to the parent process, and a forked child cannot use it");
}

void Dispatcher::use_gpu(int device) {
  if (gpu_ == nullptr) {
    const py::capsule supervisor(static_cast<Supervisor*>(host_.get()), "bucketline.Supervisor");
    const py::capsule proxy(static_cast<Proxy*>(host_.get()), "bucketline.Proxy");
    const py::capsule path = open_gpu_(device, py::make_tuple(supervisor, proxy));
    const py::module_ nvtx = py::module_::import("torch.cuda.nvtx");
    // Another thread may have got there meanwhile.
    if (gpu_ == nullptr) {
      nvtx_ = nvtx;
      std::tie(gpu_owner_, gpu_, gpu_device_) = std::tuple(path, path.get_pointer<Path>(), device);
    }
  }
  if (device == gpu_device_) return;
  throw ValueError(text("this communicator serves cuda:", gpu_device_, "; got cuda:", device));
}

// Calls action(torch's current stream), without the GIL.
template <typename Action>
auto Dispatcher::on_gpu(Action action) {
  refuse_forked_use();
  const StreamHandle stream = current_stream(gpu_device_);
  const WithoutGil unlocked;
  return action(stream);
}

std::shared_ptr<TensorOperation> Dispatcher::start(Request request, const Tensors& tensors,
                                                   const Options& options) {
  const bool is_async = read_flag("async_op", options.async_op);
  refuse_forked_use();
  in_flight_.release_finished();
  if (gpu_ != nullptr && request.collective == Collective::kBarrier) {
    if (request.algorithm == Algorithm::kNccl) request.algorithm = Algorithm::kAuto;
    if (!is_async) await_gpu();
  }
  const HeldTensors held = hold(tensors);
  Operation on_stack;
  on_stack.call.request = request;
  on_stack.call.output = std::exchange(spare_spans_, {});
  std::shared_ptr<TensorCopies> copies;
  const int device = read_tensors(held, host_->topology().rank, on_stack.call, copies);
  read_tag_and_sizes(options, on_stack.call);
  if (device == kHostDevice && !is_async) {
    {
      const WithoutGil unlocked;
      host_->run(on_stack, check_);
    }
    spare_spans_ = std::move(on_stack.call.output);
    spare_spans_.clear();
    if (copies) copies->write_back();
    return nullptr;
  }
  auto operation = std::make_shared<TensorOperation>();
  operation->call = std::move(on_stack.call);
  operation->device = device;
  operation->copies = copies;
  operation->tensors = py::make_tuple(held[0], held[1], held[2], hold_storages(held));
  try {
    submit(operation);
  } catch (...) {
    // Part of a call that broke off may be on the device.
    if (operation.use_count() > 1) in_flight_.add(operation);
    throw;
  }
  in_flight_.add(operation);
  // On a GPU, only the stream waits, and the copies are then written in its order.
  if (!is_async || (copies && device != kHostDevice)) wait(*operation);
  if (!is_async) return nullptr;
  operation->output = held[0];
  return operation;
}

void Dispatcher::submit(const std::shared_ptr<TensorOperation>& operation) {
  if (operation->device == kHostDevice) return host_->submit(operation, check_);
  use_gpu(operation->device);
  nvtx_.attr("range_push")(range_name(operation->call.request.collective));
  try {
    on_gpu([&](StreamHandle stream) {
      operation->stream = stream;
      gpu_->submit(operation, check_);
    });
  } catch (...) {
    nvtx_.attr("range_pop")();
    throw;
  }
  nvtx_.attr("range_pop")();
}

// As on the host, the call goes on after a timeout.
void Dispatcher::await_on_gpu(const TensorOperation& operation, double seconds) {
  const double deadline = now() + seconds;
  for (double checked_at = now(); !gpu_->is_completed(operation);) {
    if (now() > deadline) {
      const Failure delay = host_->explain_device_delay(seconds, operation);
      if (!gpu_->is_completed(operation)) throw Error(delay);
    } else if (now() > checked_at + kCheckInterval) {
      check_();
      checked_at = now();
    }
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

void Dispatcher::wait(TensorOperation& operation, std::optional<double> timeout) {
  if (operation.device != kHostDevice) {
    const bool is_own_stream = on_gpu([&](StreamHandle stream) {
      if (timeout) await_on_gpu(operation, *timeout);
      gpu_->wait(operation, stream, check_);
      return stream == operation.stream;
    });
    // Torch hands a freed tensor's memory only to later work on that stream.
    if (is_own_stream) std::ignore = std::exchange(operation.tensors, {});
  } else if (operation.state != Operation::State::kDone) {
    refuse_forked_use();
    const WithoutGil unlocked;
    timeout ? host_->wait_for(*timeout, operation, check_)
            : host_->wait(operation, nullptr, check_);
  }
  write_back(operation);
  in_flight_.release_finished();
}

bool Dispatcher::watch(const TensorOperation& operation, uint64_t ticket) {
  refuse_forked_use();
  return host_->watch(operation, ticket);
}

bool Dispatcher::is_completed(const TensorOperation& operation) {
  if (operation.state != Operation::State::kDone) refuse_forked_use();
  const bool is_done = operation.device == kHostDevice
                           ? host_->is_completed(operation)
                           : on_gpu([&](StreamHandle) { return gpu_->is_completed(operation); });
  if (is_done) write_back(operation);
  in_flight_.release_finished();
  return is_done;
}

std::vector<std::pair<size_t, size_t>> Dispatcher::own_elements(py::handle tensors,
                                                                py::handle algorithm,
                                                                py::handle compression) {
  Call call;
  call.request = read_request({.algorithm = algorithm, .compression = compression});
  std::shared_ptr<TensorCopies> copies;
  read_tensors(hold({tensors, py::none(), py::none()}), host_->topology().rank, call, copies);
  return bucketline::own_elements(call, host_->topology());
}

void Dispatcher::await_gpu() {
  if (gpu_ == nullptr) return;
  on_gpu([&](StreamHandle) { gpu_->catch_up(check_); });
  in_flight_.release_finished();
}

void Dispatcher::reduce_in_place(size_t fuses_below) {
  if (gpu_ != nullptr) on_gpu([&](StreamHandle) { gpu_->reduce_in_place(fuses_below); });
}

std::vector<std::string> Dispatcher::exchange(const std::string& own) {
  refuse_forked_use();
  const WithoutGil unlocked;
  return exchange_texts(*host_, own, check_);
}

void Dispatcher::set_timeout(double seconds) {
  refuse_forked_use();
  host_->set_timeout(seconds);
}

void Dispatcher::shorten_timeout(double seconds) {
  if (!is_forked_copy()) host_->shorten_timeout(seconds);
}

void Dispatcher::abort(const std::string& reason) {
  if (!is_forked_copy()) host_->abort(reason);
}

void Dispatcher::fail(const Failure& failure) {
  if (!is_forked_copy()) host_->fail(failure);
}

// Waits for the pending collectives, and then fails the pending transfers on this rank alone.
void Dispatcher::withdraw(const Failure& failure) {
  if (is_forked_copy()) return;
  try {
    for (const auto& operation : in_flight_.newest_collectives()) wait(*operation);
    await_gpu();
  } catch (const Error&) {
    return;  // nothing is pending after a failure
  }
  if (is_busy()) host_->withdraw(failure);
}

void Dispatcher::close(const std::optional<std::string>& reason) {
  if (is_forked_copy()) return;
  if (reason && is_busy()) host_->abort(*reason);
  std::exception_ptr first_error;
  {
    const WithoutGil unlocked;
    for (Path* path : {gpu_, static_cast<Path*>(host_.get())}) {
      try {
        if (path != nullptr) path->close(reason.has_value(), check_);
      } catch (...) {
        if (!first_error) first_error = std::current_exception();
      }
    }
    // Last, so that ranks which wait for this one have heard that it left.
    if (gpu_ != nullptr) gpu_->await_release();
  }
  in_flight_.release_finished();
  if (first_error) std::rethrow_exception(first_error);
}

void Dispatcher::check_while_waiting() {
  const std::optional<std::string> warning = host_->take_warning();
  const WithGil locked;
  if (warning) warn(*warning);
  if (PyErr_CheckSignals() == 0) return;
  host_->abort("was interrupted");
  throw py::error_already_set();
}

}  // namespace bucketline::bindings
