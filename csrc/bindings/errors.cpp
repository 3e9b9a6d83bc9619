#include "bindings/errors.h"

#include <pybind11/stl.h>

#include <array>
#include <new>
#include <utility>
#include <vector>

namespace py = pybind11;

namespace bucketline::bindings {
namespace {

py::object class_for(FailureKind kind) {
  constexpr std::array kClasses = {"Error", "PeerError", "MismatchError", "CollectiveTimeout"};
  return py::module_::import("bucketline").attr(kClasses[static_cast<size_t>(kind)]);
}

}  // namespace

py::object exception_for(const Failure& failure) {
  // The message may have come from another rank, cut off in the middle of a character.
  const py::object message = py::bytes(failure.message).attr("decode")("utf-8", "replace");
  return class_for(failure.kind)(message, failure.ranks);
}

Failure failure_of(const py::handle& exception) {
  Failure failure{FailureKind::kOther, py::str(exception),
                  exception.attr("ranks").cast<std::vector<int>>()};
  for (const auto kind : {FailureKind::kPeer, FailureKind::kMismatch, FailureKind::kTimeout}) {
    if (py::isinstance(exception, class_for(kind))) failure.kind = kind;
  }
  return failure;
}

void set_python_error(const std::exception& error) {
  if (const auto* failed = dynamic_cast<const Error*>(&error)) {
    try {
      const py::object exception = exception_for(failed->failure());
      py::set_error(py::type::of(exception), exception);
    } catch (py::error_already_set& instead) {
      // Making the exception runs Python, and so any signal handler that is due.
      instead.restore();
    }
    return;
  }
  PyObject* type = PyExc_RuntimeError;
  if (dynamic_cast<const TypeError*>(&error) != nullptr) type = PyExc_TypeError;
  if (dynamic_cast<const ValueError*>(&error) != nullptr) type = PyExc_ValueError;
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) type = PyExc_MemoryError;
  py::set_error(type, error.what());
}

void translate_errors() {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const Error& error) {
      set_python_error(error);
    } catch (const TypeError& error) {
      set_python_error(error);
    }
  });
}

}  // namespace bucketline::bindings
