#pragma once

#include <bit>

#include "schedule/catalogue.h"

namespace bucketline {

// How a compressed call divides. With stages within the hosts, every input of an average is first
// divided by one power of two, so that no host's sum overflows where the average would not.
// Residuals stay in the units of one rank's input either way.
struct Averaging {
  int ranks = 1;
  bool in_levels = false;
  float headroom = 1;
  float divisor = 1;  // of the whole sum

  static Averaging of(ReduceOp op, const Form& form, const Shape& shape) {
    const bool in_levels = form.levels != nullptr;
    if (op != ReduceOp::kAvg) return {.ranks = shape.ranks, .in_levels = in_levels};
    const auto headroom =
        static_cast<float>(in_levels ? std::bit_ceil(static_cast<unsigned>(shape.most)) : 1);
    return {shape.ranks, in_levels, headroom, static_cast<float>(shape.ranks) / headroom};
  }
};

}  // namespace bucketline
