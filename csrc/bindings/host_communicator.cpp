#include "bindings/host_communicator.h"

#include <pybind11/stl.h>

#include <deque>
#include <memory>
#include <utility>
#include <vector>

#include "bindings/tensors.h"
#include "host/communicator.h"

namespace py = pybind11;

namespace bucketline::bindings {
namespace {

void check_signals() {
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

// The communicator, with the Python objects whose memory it uses. The GIL guards those.
class HostCommunicator {
 public:
  HostCommunicator(Endpoint& endpoint, const Roster& roster, bool crowded, Patience patience,
                   const py::function& during_set_up)
      : in_flight_(roster.lanes) {
    const py::gil_scoped_release unlocked;
    native_ = std::make_unique<Communicator>(endpoint, roster, crowded, patience, [&] {
      const py::gil_scoped_acquire locked;
      check_signals();
      during_set_up();
    });
  }
  HostCommunicator(const HostCommunicator&) = delete;
  HostCommunicator& operator=(const HostCommunicator&) = delete;
  ~HostCommunicator() {
    // In a forked child the threads to join do not exist, and the mutexes may be held for good.
    if (native_->is_forked_copy()) std::ignore = native_.release();
  }

  Communicator& native() { return *native_; }

  // These return the tensors' device. They leave a call on a GPU to the caller.
  int run(const Request& request, py::handle output, py::handle shards, py::handle residual) {
    let_go_of_finished();
    Operation operation;
    operation.call.request = request;
    const std::array held = {snapshot(output), snapshot(shards), snapshot(residual)};
    const int device = read_tensors(held[0], held[1], held[2], operation.call);
    if (device != kHostDevice) return device;
    const py::gil_scoped_release unlocked;
    native_->run(operation, check_);
    return kHostDevice;
  }

  int submit(const std::shared_ptr<Operation>& operation, py::handle output, py::handle shards,
             py::handle residual) {
    let_go_of_finished();
    std::array held = {snapshot(output), snapshot(shards), snapshot(residual)};
    const int device = read_tensors(held[0], held[1], held[2], operation->call);
    if (device != kHostDevice) return device;
    native_->submit(operation);
    in_flight_[operation->call.request.lane].push_back({operation, std::move(held)});
    ++in_flight_count_;
    return kHostDevice;
  }

  void wait(const Operation& operation) {
    if (operation.state != Operation::State::kDone) {
      const py::gil_scoped_release unlocked;
      native_->wait(operation, check_);
    }
    let_go_of_finished();
  }

  void close() {
    {
      const py::gil_scoped_release unlocked;
      native_->close(check_);
    }
    let_go_of_finished();
  }

  bool is_busy() {
    let_go_of_finished();
    return in_flight_count_ != 0;
  }

 private:
  struct InFlight {
    std::shared_ptr<Operation> operation;
    std::array<py::object, 3> tensors;
  };

  void let_go_of_finished() {
    if (in_flight_count_ == 0) return;
    for (auto& lane : in_flight_) {
      while (!lane.empty() && !lane.front().operation->is_pending()) {
        // Freeing a tensor can run any Python code, so the queue is put in order first.
        const InFlight finished = std::move(lane.front());
        lane.pop_front();
        --in_flight_count_;
      }
    }
  }

  // Before the communicator, so that the tensors outlive its threads.
  std::vector<std::deque<InFlight>> in_flight_;
  size_t in_flight_count_ = 0;
  std::unique_ptr<Communicator> native_;
  WaitCheck check_ = [this] {
    const std::optional<std::string> warning = native_->take_warning();
    const py::gil_scoped_acquire locked;
    if (warning) {
      py::module_::import("logging")
          .attr("getLogger")("bucketline")
          .attr("warning")("%s", *warning);
    }
    check_signals();
  };
};

class Work {
 public:
  Work(py::object communicator, std::shared_ptr<Operation> operation)
      : communicator_(std::move(communicator)), operation_(std::move(operation)) {}

  void wait() {
    const py::object communicator = communicator_;
    if (!communicator) return;
    communicator.cast<HostCommunicator&>().wait(*operation_);
    communicator_ = {};
  }

  bool is_completed() {
    if (operation_->is_pending()) return false;
    wait();
    return true;
  }

  std::pair<double, double> times() const {
    if (operation_->is_pending()) throw Error("the collective has not finished");
    return {operation_->started_at, operation_->finished_at};
  }

 private:
  py::object communicator_;  // until the operation is known to have succeeded
  std::shared_ptr<Operation> operation_;
};

py::object none_or_device(int device) {
  return device == kHostDevice ? py::object(py::none()) : py::int_(device);
}

}  // namespace

void bind_communicator(py::module_& module) {
  py::class_<Work>(module, "Work", "An asynchronous collective.")
      .def("wait", &Work::wait, "Blocks until the result is in place, or raises the failure.")
      .def("is_completed", &Work::is_completed,
           "Whether the result is in place. Raises if the collective has failed.")
      .def("_times", &Work::times);

  py::class_<HostCommunicator>(module, "Communicator")
      .def(
          py::init([](Endpoint& endpoint, const Roster& roster, bool crowded, double timeout,
                      double warn_after, double set_up_timeout, const py::function& during_set_up) {
            return std::make_unique<HostCommunicator>(endpoint, roster, crowded,
                                                      Patience{timeout, warn_after, set_up_timeout},
                                                      during_set_up);
          }),
          py::arg("endpoint"), py::arg("roster"), py::kw_only(), py::arg("crowded"),
          py::arg("timeout"), py::arg("warn_after"), py::arg("set_up_timeout"),
          py::arg("during_set_up"))
      .def("run",
           [](HostCommunicator& self, const Request& request, py::handle output, py::handle shards,
              py::handle residual) {
             return none_or_device(self.run(request, output, shards, residual));
           })
      .def("submit",
           [](const py::object& self, const Request& request, py::handle output, py::handle shards,
              py::handle residual) -> py::object {
             auto operation = std::make_shared<Operation>();
             operation->call.request = request;
             const int device =
                 self.cast<HostCommunicator&>().submit(operation, output, shards, residual);
             if (device != kHostDevice) return py::int_(device);
             return py::cast(Work(self, std::move(operation)));
           })
      .def("close", &HostCommunicator::close)
      .def("is_busy", &HostCommunicator::is_busy)
      .def("abort",
           [](HostCommunicator& self, const std::string& reason) { self.native().abort(reason); })
      .def("choose", [](HostCommunicator& self,
                        size_t bytes) { return name(self.native().choose_all_reduce(bytes)); })
      .def("supervisor", [](HostCommunicator& self) {
        return py::capsule(static_cast<Supervisor*>(&self.native()), "bucketline.Supervisor");
      });
}

}  // namespace bucketline::bindings
