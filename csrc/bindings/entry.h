#pragma once

#include <pybind11/pybind11.h>

namespace bucketline::bindings {

// Returns the function through which every collective of a Dispatcher is called. `Run` in _core.pyi
// has its signature. Each Work gets `future_of`.
//
// It is a bare C function because a small all-reduce takes less time than pybind11's dispatch and a
// second Python frame together.
pybind11::object make_entry(const pybind11::object& dispatcher, pybind11::function future_of);

}  // namespace bucketline::bindings
