#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "bindings/in_flight.h"
#include "bindings/options.h"
#include "call/path.h"
#include "host/communicator.h"

namespace bucketline::bindings {

// Of a call's range in profilers.
inline std::string range_name(Collective collective) {
  return std::string("bucketline::").append(name(collective));
}

// Hands each call to the path of its tensors' device. The GIL guards it.
class Dispatcher {
 public:
  Dispatcher(const Endpoint& endpoint, const Roster& roster, Processors processors,
             Timeouts timeouts, const pybind11::function& during_set_up);
  Dispatcher(const Dispatcher&) = delete;
  Dispatcher& operator=(const Dispatcher&) = delete;
  ~Dispatcher();

  Communicator& host() { return *host_; }
  // `open_gpu(device, host)` makes the GPU's path, at the first call on a CUDA tensor.
  void serve_gpus(pybind11::function open_gpu) { open_gpu_ = std::move(open_gpu); }

  Request read_request(const Options& options) const {
    return bindings::read_request(options, host_->topology().size(), host_->lanes());
  }
  // Returns the operation if `async_op` is set, and otherwise waits for it.
  std::shared_ptr<TensorOperation> start(Request request, const Tensors& tensors,
                                         const Options& options);
  // On a GPU only the current stream waits, unless there is a `timeout`.
  void wait(TensorOperation& operation, std::optional<double> timeout = {});
  // Only the host's operations can be watched.
  bool watch(const TensorOperation& operation, uint64_t ticket);
  bool is_completed(const TensorOperation& operation);
  // See schedule/halves.h.
  std::vector<std::pair<size_t, size_t>> own_elements(pybind11::handle tensors,
                                                      pybind11::handle algorithm,
                                                      pybind11::handle compression);

  void await_gpu();
  // See Path. The GPU's must be open.
  void reduce_in_place(size_t fuses_below);

  bool is_busy() const { return host_->is_busy() || (gpu_ != nullptr && gpu_->is_busy()); }
  std::vector<std::string> exchange(const std::string& own);
  void set_timeout(double seconds);
  void shorten_timeout(double seconds);
  void abort(const std::string& reason);
  void fail(const Failure& failure);
  void withdraw(const Failure& failure);
  // With a `reason`, what is pending fails instead of being awaited.
  void close(const std::optional<std::string>& reason);

 private:
  // A forked child has the objects, but none of their threads, sockets or shared memory.
  bool is_forked_copy() const { return generation_ != fork_generation(); }
  void refuse_forked_use() const;
  void use_gpu(int device);
  template <typename Action>
  auto on_gpu(Action action);
  void submit(const std::shared_ptr<TensorOperation>& operation);
  void await_on_gpu(const TensorOperation& operation, double seconds);
  void check_while_waiting();

  uint32_t generation_ = fork_generation();
  InFlight in_flight_;    // before the paths, so that the tensors outlive their threads
  SpanList spare_spans_;  // saves a blocking call its allocations
  std::unique_ptr<Communicator> host_;
  pybind11::function open_gpu_;
  pybind11::object gpu_owner_;
  Path* gpu_ = nullptr;
  int gpu_device_ = kHostDevice;
  pybind11::object nvtx_;
  WaitCheck check_ = [this] { check_while_waiting(); };
};

}  // namespace bucketline::bindings
