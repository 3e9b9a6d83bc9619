#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <string>

// The part of NCCL's C interface that we call, so that building needs neither its header nor its
// library. tests/cuda/nccl_declarations.cpp holds every line of this to the real nccl.h.
namespace bucketline::cuda::nccl {

// The oldest with every field of Config.
inline constexpr int kOldestVersion = 21700;

// NOLINTBEGIN(performance-enum-size): C enums are as wide as an int.
enum class Result : int { kSuccess = 0, kInProgress = 7 };
enum class Op : int { kSum = 0, kProd = 1, kMax = 2, kMin = 3 };
enum class Type : int {
  kInt8 = 0,
  kUInt8 = 1,
  kInt32 = 2,
  kInt64 = 4,
  kFloat16 = 6,
  kFloat32 = 7,
  kFloat64 = 8,
  kBFloat16 = 9,
};
// NOLINTEND(performance-enum-size)

struct Comm;

struct UniqueId {
  std::array<char, 128> bytes;
};

// Later versions append fields, and give their defaults to those beyond `size`.
struct Config {
  static constexpr int kDefault = INT_MIN;

  size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = kOldestVersion;
  int blocking = kDefault;
  int cluster_size = kDefault;
  int fewest_blocks = kDefault;
  int most_blocks = kDefault;
  const char* network = nullptr;
};

struct Api {
  Result (*get_version)(int*);
  const char* (*get_error_string)(Result);
  const char* (*get_last_error)(Comm*);
  Result (*get_unique_id)(UniqueId*);
  Result (*comm_init_rank_config)(Comm**, int, UniqueId, int, Config*);
  Result (*comm_get_async_error)(Comm*, Result*);
  Result (*comm_finalize)(Comm*);
  Result (*comm_destroy)(Comm*);
  Result (*comm_abort)(Comm*);
  Result (*comm_revoke)(Comm*, int);  // null before NCCL 2.28
  Result (*group_start)();
  Result (*group_end)();
  Result (*send)(const void*, size_t, Type, int, Comm*, cudaStream_t);
  Result (*recv)(void*, size_t, Type, int, Comm*, cudaStream_t);
  Result (*all_reduce)(const void*, void*, size_t, Type, Op, Comm*, cudaStream_t);
  Result (*broadcast)(const void*, void*, size_t, Type, int, Comm*, cudaStream_t);
  Result (*reduce)(const void*, void*, size_t, Type, Op, int, Comm*, cudaStream_t);
  Result (*reduce_scatter)(const void*, void*, size_t, Type, Op, Comm*, cudaStream_t);
  Result (*all_gather)(const void*, void*, size_t, Type, Comm*, cudaStream_t);
};

// Takes the copy that the process has already loaded, which is torch's; else the one at
// `packaged_path`, if that is not empty; else the system's. Needs no GPU. Throws Error.
Api load(const std::string& packaged_path);

}  // namespace bucketline::cuda::nccl
