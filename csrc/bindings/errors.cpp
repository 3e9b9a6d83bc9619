#include "bindings/errors.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <exception>
#include <utility>

#include "base/error.h"

namespace py = pybind11;

namespace bucketline::bindings {
namespace {

void raise(const Failure& failure) {
  constexpr std::array kClasses = {"Error", "PeerError", "MismatchError", "CollectiveTimeout"};
  const py::object type =
      py::module_::import("bucketline.errors").attr(kClasses[static_cast<size_t>(failure.kind)]);
  // The message may have come from another rank, cut off in the middle of a character.
  const py::object message = py::bytes(failure.message).attr("decode")("utf-8", "replace");
  py::set_error(type, type(message, failure.ranks));
}

}  // namespace

void translate_errors() {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const Error& error) {
      raise(error.failure());
    } catch (const TypeError& error) {
      py::set_error(PyExc_TypeError, error.what());
    }
  });
}

}  // namespace bucketline::bindings
