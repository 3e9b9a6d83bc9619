#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <memory>

#include "bindings/tensor_copies.h"
#include "call/operation.h"

namespace bucketline::bindings {

inline constexpr int kHostDevice = -1;

// A call's output, shards and residual. Each is a tensor, a list or tuple of tensors, or None.
using Tensors = std::array<pybind11::handle, 3>;
using HeldTensors = std::array<pybind11::object, 3>;

// Keeps the tensors alive, even if the caller changes a list while they are in use.
inline HeldTensors hold(const Tensors& tensors) {
  const auto snapshot = [](pybind11::handle given) {
    auto held = pybind11::reinterpret_borrow<pybind11::object>(given);
    return PyList_Check(given.ptr()) ? pybind11::tuple(held) : std::move(held);
  };
  return {snapshot(tensors[0]), snapshot(tensors[1]), snapshot(tensors[2])};
}

// Keeps their memory alive, even if the caller gives a tensor another.
pybind11::object hold_storages(const HeldTensors& tensors);

// Reads them into a call's spans and dtype. Returns the CUDA device's index, or kHostDevice. Throws
// TypeError or ValueError unless all share one dtype and one device. Makes `copies` if a tensor is
// a lazy view, or a GPU's in a transfer, and reads a copy of that.
int read_tensors(const HeldTensors& tensors, int rank, Call& call,
                 std::shared_ptr<TensorCopies>& copies);

// Torch's, on that CUDA device.
StreamHandle current_stream(int device);

}  // namespace bucketline::bindings
