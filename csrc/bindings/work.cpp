#include "bindings/work.h"

#include "base/error.h"
#include "bindings/dispatcher.h"

namespace py = pybind11;

namespace bucketline::bindings {

void Work::wait(const py::object& timeout) {
  std::optional<double> seconds;
  if (!timeout.is_none()) seconds = read_timeout(timeout);
  const py::object dispatcher = dispatcher_;
  if (!dispatcher) return;
  dispatcher.cast<Dispatcher&>().wait(*operation_, seconds);
  if (!operation_->is_pending()) dispatcher_ = {};
}

bool Work::is_completed() {
  const py::object dispatcher = dispatcher_;
  if (dispatcher && !dispatcher.cast<Dispatcher&>().is_completed(*operation_)) return false;
  dispatcher_ = {};
  return true;
}

py::object Work::get_future(const py::object& self) {
  const Work& work = self.cast<Work&>();
  py::list tensors;
  if (PyTuple_Check(work.output_.ptr())) {
    tensors = py::list(work.output_);
  } else if (!work.output_.is_none()) {
    tensors.append(work.output_);
  }
  return work.future_of_(self, tensors);
}

bool Work::watch(uint64_t ticket) {
  return dispatcher_ && dispatcher_.cast<Dispatcher&>().watch(*operation_, ticket);
}

int Work::source() const {
  if (operation_->signature.collective != Collective::kRecv ||
      operation_->state != Operation::State::kDone) {
    throw Error("only a recv that has finished has a source");
  }
  return operation_->peer;
}

std::optional<std::pair<double, double>> Work::times() const {
  if (is_on_gpu() || is_transfer()) return std::nullopt;
  if (operation_->is_pending()) throw Error("the collective has not finished");
  return std::pair(operation_->started_at, operation_->finished_at);
}

}  // namespace bucketline::bindings
