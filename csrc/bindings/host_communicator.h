#pragma once

#include <pybind11/pybind11.h>

namespace bucketline::bindings {

void bind_communicator(pybind11::module_& module);

}  // namespace bucketline::bindings
