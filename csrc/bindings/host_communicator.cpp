#include "bindings/host_communicator.h"

#include <optional>
#include <string>
#include <tuple>

#include "bindings/gil.h"
#include "bindings/tensors.h"

namespace py = pybind11;

namespace bucketline::bindings {
namespace {

void check_signals() {
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

std::array<py::object, 3> hold(const Arguments& tensors) {
  return {snapshot(tensors[0]), snapshot(tensors[1]), snapshot(tensors[2])};
}

}  // namespace

HostCommunicator::HostCommunicator(Endpoint& endpoint, const Roster& roster, bool crowded,
                                   Patience patience, const py::function& during_set_up)
    : in_flight_(roster.lanes) {
  const WithoutGil unlocked;
  native_ = std::make_unique<Communicator>(endpoint, roster, crowded, patience, [&] {
    const WithGil locked;
    check_signals();
    during_set_up();
  });
}

HostCommunicator::~HostCommunicator() {
  // In a forked child the threads to join do not exist, and the mutexes may be held for good.
  if (native_->is_forked_copy()) std::ignore = native_.release();
}

int HostCommunicator::run(const Request& request, const Arguments& tensors) {
  let_go_of_finished();
  Operation operation;
  operation.call.request = request;
  operation.call.output = std::exchange(spare_spans_, {});
  const auto held = hold(tensors);
  const int device = read_tensors(held[0], held[1], held[2], operation.call);
  if (device == kHostDevice) {
    const WithoutGil unlocked;
    native_->run(operation, check_);
  }
  spare_spans_ = std::move(operation.call.output);
  spare_spans_.clear();
  return device;
}

int HostCommunicator::submit(const std::shared_ptr<Operation>& operation,
                             const Arguments& tensors) {
  let_go_of_finished();
  auto held = hold(tensors);
  const int device = read_tensors(held[0], held[1], held[2], operation->call);
  if (device != kHostDevice) return device;
  native_->submit(operation);
  in_flight_[operation->call.request.lane].push_back({operation, std::move(held)});
  ++in_flight_count_;
  return kHostDevice;
}

void HostCommunicator::wait(const Operation& operation) {
  if (operation.state != Operation::State::kDone) {
    const WithoutGil unlocked;
    native_->wait(operation, check_);
  }
  let_go_of_finished();
}

void HostCommunicator::close() {
  {
    const WithoutGil unlocked;
    native_->close(check_);
  }
  let_go_of_finished();
}

void HostCommunicator::let_go_of_finished() {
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

void HostCommunicator::check_while_waiting() {
  const std::optional<std::string> warning = native_->take_warning();
  const WithGil locked;
  if (warning) {
    py::module_::import("logging").attr("getLogger")("bucketline").attr("warning")("%s", *warning);
  }
  check_signals();
}

void Work::wait() {
  const py::object communicator = communicator_;
  if (!communicator) return;
  communicator.cast<HostCommunicator&>().wait(*operation_);
  communicator_ = {};
}

bool Work::is_completed() {
  if (operation_->is_pending()) return false;
  wait();
  return true;
}

std::pair<double, double> Work::times() const {
  if (operation_->is_pending()) throw Error("the collective has not finished");
  return {operation_->started_at, operation_->finished_at};
}

}  // namespace bucketline::bindings
