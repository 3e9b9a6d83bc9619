#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <deque>
#include <memory>
#include <utility>
#include <vector>

#include "host/communicator.h"

namespace bucketline::bindings {

// A call's output, shards and residual, as Python gave them.
using Arguments = std::array<pybind11::handle, 3>;

// The communicator, with the Python objects whose memory it uses. The GIL guards those.
class HostCommunicator {
 public:
  HostCommunicator(Endpoint& endpoint, const Roster& roster, bool crowded, Patience patience,
                   const pybind11::function& during_set_up);
  HostCommunicator(const HostCommunicator&) = delete;
  HostCommunicator& operator=(const HostCommunicator&) = delete;
  ~HostCommunicator();

  Communicator& native() { return *native_; }

  // These return the tensors' device. They leave a call on a GPU to the caller.
  int run(const Request& request, const Arguments& tensors);
  int submit(const std::shared_ptr<Operation>& operation, const Arguments& tensors);

  void wait(const Operation& operation);
  void close();

 private:
  struct InFlight {
    std::shared_ptr<Operation> operation;
    std::array<pybind11::object, 3> tensors;
  };

  void let_go_of_finished();
  void check_while_waiting();

  // Before the communicator, so that the tensors outlive its threads.
  std::vector<std::deque<InFlight>> in_flight_;
  size_t in_flight_count_ = 0;
  SpanList spare_spans_;  // saves a blocking call its allocations
  std::unique_ptr<Communicator> native_;
  WaitCheck check_ = [this] { check_while_waiting(); };
};

// An asynchronous collective, as Python sees it.
class Work {
 public:
  Work(pybind11::object communicator, std::shared_ptr<Operation> operation)
      : communicator_(std::move(communicator)), operation_(std::move(operation)) {}

  void wait();
  bool is_completed();
  std::pair<double, double> times() const;

 private:
  pybind11::object communicator_;  // until the operation is known to have succeeded
  std::shared_ptr<Operation> operation_;
};

}  // namespace bucketline::bindings
