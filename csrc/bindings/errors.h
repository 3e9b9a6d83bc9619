#pragma once

#include <pybind11/pybind11.h>

#include <exception>

#include "base/error.h"

namespace bucketline::bindings {

// A bucketline.Error, or the subclass for its kind.
pybind11::object exception_for(const Failure& failure);

Failure failure_of(const pybind11::handle& exception);

void set_python_error(const std::exception& error);

// Turns the exceptions of base/error.h into the package's, for the calling module.
void translate_errors();

}  // namespace bucketline::bindings
