#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <optional>
#include <utility>

#include "bindings/in_flight.h"

namespace bucketline::bindings {

// An asynchronous call on either device, as Python sees it.
class Work {
 public:
  // `future_of(work, tensors)` makes the future.
  Work(pybind11::object dispatcher, std::shared_ptr<TensorOperation> operation,
       pybind11::function future_of)
      : dispatcher_(std::move(dispatcher)),
        operation_(std::move(operation)),
        output_(std::move(operation_->output)),
        future_of_(std::move(future_of)) {}

  void wait(const pybind11::object& timeout);
  bool is_completed();
  static pybind11::object get_future(const pybind11::object& self);

  // Has the ticket added to the dispatcher's completions once the call ends. False if it has ended.
  bool watch(uint64_t ticket);
  bool is_on_gpu() const { return operation_->device != kHostDevice; }
  bool is_transfer() const { return bucketline::is_transfer(operation_->signature.collective); }
  // The rank from which a finished receive has come.
  int source() const;
  // When it started and ended. Only the host's collectives are measured.
  std::optional<std::pair<double, double>> times() const;

 private:
  pybind11::object dispatcher_;  // until the operation is known to have succeeded
  std::shared_ptr<TensorOperation> operation_;
  pybind11::object output_;
  pybind11::function future_of_;
};

}  // namespace bucketline::bindings
