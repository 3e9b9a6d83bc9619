#pragma once

#include <pybind11/pybind11.h>

namespace bucketline::bindings {

// Returns the function through which every collective of `host`, a HostCommunicator, is called:
//
//   enter(owner, collective, op, algorithm, compression, root, lane, output, shards, residual,
//         async_op)
//
// Options that it has not seen before go to owner._check_options, and a call on CUDA tensors to
// owner._run_on_gpu. It is a bare C function because a small all-reduce takes less time than
// pybind11's dispatch and a second Python frame together.
pybind11::object make_entry(const pybind11::object& host);

}  // namespace bucketline::bindings
