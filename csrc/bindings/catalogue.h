#pragma once

#include <pybind11/pybind11.h>

namespace bucketline::bindings {

// The names of the algorithms and codecs, what each can do, and the cost model.
void bind_catalogue(pybind11::module_& module);

}  // namespace bucketline::bindings
