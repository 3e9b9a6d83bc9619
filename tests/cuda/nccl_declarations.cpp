// Compiles only if cuda/nccl/api.h agrees with the real nccl.h. The test compiles it; nothing runs.
#include <nccl.h>

#include <cstddef>
#include <type_traits>

#include "cuda/nccl/api.h"

namespace {

using namespace bucketline::cuda::nccl;

// NCCL's name for one of our types.
template <typename T>
struct Theirs : std::type_identity<T> {};
template <typename T>
struct Theirs<T*> : std::type_identity<typename Theirs<T>::type*> {};
template <typename Return, typename... Arguments>
struct Theirs<Return(Arguments...)>
    : std::type_identity<typename Theirs<Return>::type(typename Theirs<Arguments>::type...)> {};
template <>
struct Theirs<Result> : std::type_identity<ncclResult_t> {};
template <>
struct Theirs<Op> : std::type_identity<ncclRedOp_t> {};
template <>
struct Theirs<Type> : std::type_identity<ncclDataType_t> {};
template <>
struct Theirs<Comm> : std::type_identity<ncclComm> {};
template <>
struct Theirs<UniqueId> : std::type_identity<ncclUniqueId> {};
template <>
struct Theirs<Config> : std::type_identity<ncclConfig_t> {};

template <typename Ours, typename Real>
constexpr int same_function(Ours Api::* /*ours*/, Real /*real*/) {
  static_assert(std::is_same_v<typename Theirs<Ours>::type, Real>);
  return 1;
}

static_assert(sizeof(Api) / sizeof(void*) ==
              same_function(&Api::get_version, ncclGetVersion) +
                  same_function(&Api::get_error_string, ncclGetErrorString) +
                  same_function(&Api::get_last_error, ncclGetLastError) +
                  same_function(&Api::get_unique_id, ncclGetUniqueId) +
                  same_function(&Api::comm_init_rank_config, ncclCommInitRankConfig) +
                  same_function(&Api::comm_get_async_error, ncclCommGetAsyncError) +
                  same_function(&Api::comm_finalize, ncclCommFinalize) +
                  same_function(&Api::comm_destroy, ncclCommDestroy) +
                  same_function(&Api::comm_abort, ncclCommAbort) +
                  same_function(&Api::comm_revoke, ncclCommRevoke) +
                  same_function(&Api::group_start, ncclGroupStart) +
                  same_function(&Api::group_end, ncclGroupEnd) +
                  same_function(&Api::send, ncclSend) + same_function(&Api::recv, ncclRecv) +
                  same_function(&Api::all_reduce, ncclAllReduce) +
                  same_function(&Api::broadcast, ncclBroadcast) +
                  same_function(&Api::reduce, ncclReduce) +
                  same_function(&Api::reduce_scatter, ncclReduceScatter) +
                  same_function(&Api::all_gather, ncclAllGather));

template <typename Ours>
constexpr bool same(Ours ours, typename Theirs<Ours>::type real) {
  return sizeof ours == sizeof real && static_cast<int>(ours) == static_cast<int>(real);
}

static_assert(same(Result::kSuccess, ncclSuccess) && same(Result::kInProgress, ncclInProgress));
static_assert(same(Op::kSum, ncclSum) && same(Op::kProd, ncclProd) && same(Op::kMax, ncclMax) &&
              same(Op::kMin, ncclMin));
static_assert(same(Type::kInt8, ncclInt8) && same(Type::kUInt8, ncclUint8) &&
              same(Type::kInt32, ncclInt32) && same(Type::kInt64, ncclInt64) &&
              same(Type::kFloat16, ncclFloat16) && same(Type::kFloat32, ncclFloat32) &&
              same(Type::kFloat64, ncclFloat64) && same(Type::kBFloat16, ncclBfloat16));
static_assert(sizeof(UniqueId) == sizeof(ncclUniqueId) &&
              alignof(UniqueId) == alignof(ncclUniqueId));

constexpr Config kOurs;
constexpr ncclConfig_t kReal = NCCL_CONFIG_INITIALIZER;

#define SAME_PLACE(ours, real)                               \
  (offsetof(Config, ours) == offsetof(ncclConfig_t, real) && \
   std::is_same_v<decltype(Config::ours), decltype(ncclConfig_t::real)>)
#define SAME_FIELD(ours, real) (SAME_PLACE(ours, real) && kOurs.ours == kReal.real)

static_assert(SAME_PLACE(size, size) && SAME_PLACE(version, version) && SAME_FIELD(magic, magic));
static_assert(SAME_FIELD(blocking, blocking) && SAME_FIELD(cluster_size, cgaClusterSize));
static_assert(SAME_FIELD(fewest_blocks, minCTAs) && SAME_FIELD(most_blocks, maxCTAs));
static_assert(SAME_FIELD(network, netName) && sizeof(Config) == offsetof(ncclConfig_t, splitShare));
static_assert(kOldestVersion == NCCL_VERSION(2, 17, 0));

}  // namespace
