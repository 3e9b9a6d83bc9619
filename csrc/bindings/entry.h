#pragma once

#include <pybind11/pybind11.h>

namespace bucketline::bindings {

// Returns the function through which every collective of `host`, a HostCommunicator, is called:
//
//   enter(collective, op, algorithm, compression, root, lane, output, shards, residual, async_op)
//
// Options that it has not seen before go to `check_options`, and a call on CUDA tensors to
// `run_on_gpu`. It is a bare C function because a small all-reduce takes less time than pybind11's
// dispatch and a second Python frame together.
pybind11::object make_entry(const pybind11::object& host, pybind11::function check_options,
                            pybind11::function run_on_gpu);

}  // namespace bucketline::bindings
