#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

// The algorithms that have schedules: each one's enumerator, its name, and its file in
// schedule/algorithms. Of two that cost the same, `auto` takes the later.
#define BUCKETLINE_ALGORITHMS(ENTRY)                            \
  ENTRY(kChain, "chain", chain)                                 \
  ENTRY(kRing, "ring", ring)                                    \
  ENTRY(kTree, "tree", tree)                                    \
  ENTRY(kHalvingDoubling, "halving-doubling", halving_doubling) \
  ENTRY(kDirect, "direct", direct)                              \
  ENTRY(kHierarchical, "hierarchical", hierarchical)

namespace bucketline {

enum class Collective : uint8_t {
  kAllReduce,
  kBroadcast,
  kReduce,
  kReduceScatter,
  kAllGather,
  kBarrier,
  // A GPU leaves those from here on to the host.
  kGather,
  kScatter,
  kAllToAll,
  kSend,
  kRecv,
};
enum class ReduceOp : uint8_t { kSum, kAvg, kMin, kMax, kProd, kAnd, kOr, kXor };
#define BUCKETLINE_ENUMERATOR(enumerator, name, file) enumerator,
enum class Algorithm : uint8_t { kAuto, BUCKETLINE_ALGORITHMS(BUCKETLINE_ENUMERATOR) kNccl };
#undef BUCKETLINE_ENUMERATOR
enum class Compression : uint8_t { kNone, kFp16, kBf16, kInt8, kInt4 };
// Of an all-reduce: see schedule/halves.h.
enum class Half : uint8_t { kBoth, kReduceScatter, kAllGather };

inline constexpr auto kCollectiveNames = std::to_array<std::string_view>(
    {"all_reduce", "broadcast", "reduce", "reduce_scatter", "all_gather", "barrier", "gather",
     "scatter", "all_to_all", "send", "recv"});
inline constexpr auto kOpNames =
    std::to_array<std::string_view>({"sum", "avg", "min", "max", "prod", "band", "bor", "bxor"});
#define BUCKETLINE_NAME(enumerator, name, file) name,
inline constexpr auto kAlgorithmNames =
    std::to_array<std::string_view>({"auto", BUCKETLINE_ALGORITHMS(BUCKETLINE_NAME) "nccl"});
#undef BUCKETLINE_NAME
inline constexpr auto kCompressionNames =
    std::to_array<std::string_view>({"none", "fp16", "bf16", "int8", "int4"});
inline constexpr auto kHalfNames =
    std::to_array<std::string_view>({"both", "reduce_scatter", "all_gather"});

constexpr std::string_view name(Collective collective) {
  return kCollectiveNames[static_cast<size_t>(collective)];
}
constexpr std::string_view name(ReduceOp op) {
  return kOpNames[static_cast<size_t>(op)];
}
constexpr std::string_view name(Algorithm algorithm) {
  return kAlgorithmNames[static_cast<size_t>(algorithm)];
}
constexpr std::string_view name(Compression compression) {
  return kCompressionNames[static_cast<size_t>(compression)];
}

constexpr bool is_rooted(Collective collective) {
  return collective == Collective::kBroadcast || collective == Collective::kReduce ||
         collective == Collective::kGather || collective == Collective::kScatter;
}

// Each share goes from one rank to one other, as it is.
constexpr bool is_personalized(Collective collective) {
  return collective >= Collective::kGather && collective <= Collective::kAllToAll;
}

// A sharded collective has an input and an output, of which some hold a share for every rank.
constexpr bool is_sharded(Collective collective) {
  return collective == Collective::kReduceScatter || collective == Collective::kAllGather ||
         is_personalized(collective);
}

// Between two ranks, and outside the order of the collectives.
constexpr bool is_transfer(Collective collective) {
  return collective >= Collective::kSend;
}

constexpr bool is_bitwise(ReduceOp op) {
  return op >= ReduceOp::kAnd;
}

constexpr bool reduces(Collective collective) {
  return collective == Collective::kAllReduce || collective == Collective::kReduce ||
         collective == Collective::kReduceScatter;
}

inline constexpr int kAnySource = -1;

// The options of one call.
struct Request {
  Collective collective = Collective::kAllReduce;
  ReduceOp op = ReduceOp::kSum;
  Algorithm algorithm = Algorithm::kAuto;
  Compression compression = Compression::kNone;
  int root = 0;  // or the peer of a transfer, which for a receive may be kAnySource
  int lane = 0;
  Half half = Half::kBoth;
  bool as_is = false;  // never packed by the lossless codec, so that its time describes the link
  // The caller expects to wait for it at once, so no thread is woken. One takes over if it doesn't.
  bool is_awaited_soon = false;

  bool operator==(const Request&) const = default;
};

}  // namespace bucketline
