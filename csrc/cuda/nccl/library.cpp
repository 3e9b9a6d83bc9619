#include <dlfcn.h>

#include "base/error.h"
#include "cuda/nccl/api.h"

namespace bucketline::cuda::nccl {
namespace {

constexpr const char* kLibraryName = "libnccl.so.2";

// Never closed: NCCL's threads may outlive a communicator.
void* open_library(const std::string& packaged_path) {
  void* library = dlopen(kLibraryName, RTLD_NOW | RTLD_NOLOAD);
  if (library == nullptr) {
    library = dlopen(packaged_path.empty() ? kLibraryName : packaged_path.c_str(), RTLD_NOW);
  }
  if (library == nullptr) {
    throw Error(text("could not load NCCL: ", dlerror(),
                     ". A CUDA build of torch brings it; for one that does not, install "
                     "nvidia-nccl-cu12 or put ",
                     kLibraryName, " on LD_LIBRARY_PATH"));
  }
  return library;
}

template <typename Function>
void bind(void* library, const char* symbol, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, symbol));
  if (function == nullptr) throw Error(text(kLibraryName, " has no function ", symbol));
}

}  // namespace

Api load(const std::string& packaged_path) {
  void* library = open_library(packaged_path);
  Api api{};
  bind(library, "ncclGetVersion", api.get_version);
  int version = 0;
  if (api.get_version(&version) != Result::kSuccess || version < kOldestVersion) {
    throw Error(text("NCCL's version code is ", version, "; Bucketline needs ", kOldestVersion));
  }
  bind(library, "ncclGetErrorString", api.get_error_string);
  bind(library, "ncclGetLastError", api.get_last_error);
  bind(library, "ncclGetUniqueId", api.get_unique_id);
  bind(library, "ncclCommInitRankConfig", api.comm_init_rank_config);
  bind(library, "ncclCommGetAsyncError", api.comm_get_async_error);
  bind(library, "ncclCommFinalize", api.comm_finalize);
  bind(library, "ncclCommDestroy", api.comm_destroy);
  bind(library, "ncclCommAbort", api.comm_abort);
  api.comm_revoke = reinterpret_cast<decltype(api.comm_revoke)>(dlsym(library, "ncclCommRevoke"));
  bind(library, "ncclGroupStart", api.group_start);
  bind(library, "ncclGroupEnd", api.group_end);
  bind(library, "ncclSend", api.send);
  bind(library, "ncclRecv", api.recv);
  bind(library, "ncclAllReduce", api.all_reduce);
  bind(library, "ncclBroadcast", api.broadcast);
  bind(library, "ncclReduce", api.reduce);
  bind(library, "ncclReduceScatter", api.reduce_scatter);
  bind(library, "ncclAllGather", api.all_gather);
  return api;
}

}  // namespace bucketline::cuda::nccl
