// Gathers the kernels as compiled for the including file's instruction set.
#pragma once

#include "kernels/codecs.h"
#include "kernels/kernels.h"
#include "kernels/lossless/messages.h"
#include "kernels/reductions.h"

namespace bucketline {
namespace {

constexpr Kernels build_kernels(const char* instruction_set) noexcept {
  return {instruction_set, find_reducer, widen,   narrow, encode, decode, add,
          divide,          keep_error,   take_up, pack,   unpack};
}

}  // namespace
}  // namespace bucketline
