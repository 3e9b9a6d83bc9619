#pragma once

#include <pybind11/pybind11.h>

#include "call/call.h"

namespace bucketline::bindings {

// The arguments that may change with every call, and so are no part of a Request. Each is null if
// it was left out.
struct Extras {
  pybind11::handle tag;
  pybind11::handle output_sizes;
  pybind11::handle input_sizes;
};

// Throws TypeError or ValueError.
void read_extras(const Extras& extras, Call& call);

}  // namespace bucketline::bindings
