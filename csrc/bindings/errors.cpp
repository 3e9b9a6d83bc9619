#include "bindings/errors.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <new>
#include <utility>

#include "base/error.h"

namespace py = pybind11;

namespace bucketline::bindings {
namespace {

void raise(const Failure& failure) {
  constexpr std::array kClasses = {"Error", "PeerError", "MismatchError", "CollectiveTimeout"};
  const py::object type =
      py::module_::import("bucketline").attr(kClasses[static_cast<size_t>(failure.kind)]);
  // The message may have come from another rank, cut off in the middle of a character.
  const py::object message = py::bytes(failure.message).attr("decode")("utf-8", "replace");
  py::set_error(type, type(message, failure.ranks));
}

}  // namespace

void set_python_error(const std::exception& error) {
  if (const auto* failed = dynamic_cast<const Error*>(&error)) return raise(failed->failure());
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
