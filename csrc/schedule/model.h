#pragma once

#include <cstddef>

#include "call/request.h"
#include "schedule/catalogue.h"

namespace bucketline {

// The figures of the cost model, in seconds. A job's are fixed rather than measured, so that all
// ranks choose alike, and so that two runs on the same machines add in the same order.
struct Link {
  double latency = 0;      // of one hop
  double per_message = 0;  // of the sender's and the receiver's time
  double per_byte = 0;
  double crossing = 1;  // how much more a byte costs when it does not stay on the line
  size_t smallest_block = 0;
  size_t largest_block = 0;
  double per_byte_summed = 0;
  // Between the ranks of one host, in a job that has other hosts too.
  struct {
    double latency = 0;
    double per_message = 0;
    double per_byte = 0;
  } local{};
};

struct Choice {
  const Form* form = nullptr;
  size_t block_bytes = 0;  // a power of two times the link's smallest block
  double seconds = 0;      // only where there was a choice
};

// The form on which a call runs, on the CPU or on a GPU, for a vector of `bytes`. Where the request
// leaves a choice, it is the fastest.
Choice choose(const Request& request, size_t bytes, const Shape& shape, const Link& link);

}  // namespace bucketline
