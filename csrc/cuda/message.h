#pragma once

#include <cstddef>

namespace bucketline::cuda {

// One rank's end of a transfer between two GPUs.
struct Message {
  bool is_send;
  int peer;
  std::byte* data;
  size_t bytes;
  size_t landing = 0;  // for a send by the peer transport: where it goes in the receiver's arena
};

}  // namespace bucketline::cuda
