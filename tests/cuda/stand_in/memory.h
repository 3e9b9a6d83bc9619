#pragma once

#include <cstddef>

namespace bucketline::stand_in {

// Whether the current device has this host memory pinned and mapped. Needs the machine's lock.
bool is_pinned(const void* address, size_t bytes);

}  // namespace bucketline::stand_in
