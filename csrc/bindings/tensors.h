#pragma once

#include <pybind11/pybind11.h>

#include "base/call.h"

namespace bucketline::bindings {

inline constexpr int kHostDevice = -1;

// Reads Python arguments into a call's spans and dtype. Each is a tensor, a list or tuple of
// tensors, or None where the collective has no such argument. Returns the CUDA device's index, or
// kHostDevice. Throws TypeError or ValueError unless all share one dtype and one device.
int read_tensors(pybind11::handle output, pybind11::handle shards, pybind11::handle residual,
                 Call& call);

}  // namespace bucketline::bindings
