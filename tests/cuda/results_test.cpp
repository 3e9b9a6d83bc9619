// The GPU path gives the host path's bits.
#include <doctest/doctest.h>

#include <sys/mman.h>

#include <algorithm>
#include <array>

#include "kernels/kernels.h"
#include "seeded.h"
#include "trial.h"

namespace bucketline::testing {
namespace {

using enum Algorithm;
using enum Collective;

#define BUCKETLINE_ENUMERATOR(enumerator, name, file) enumerator,
constexpr std::array kAlgorithms = {kAuto, BUCKETLINE_ALGORITHMS(BUCKETLINE_ENUMERATOR) kNccl};
#undef BUCKETLINE_ENUMERATOR
constexpr std::array kCollectives = {kAllReduce, kBroadcast, kReduce, kReduceScatter, kAllGather};

// Draws the same on every rank.
class Draws {
 public:
  Draws(const GpuJob& job, unsigned seed) : job_(job), random_(seeded(seed)) {}

  size_t below(size_t limit) { return random_() % limit; }

  Trial trial(Collective collective, ReduceOp op, Algorithm algorithm, DType dtype, size_t count) {
    const int root = is_rooted(collective) ? static_cast<int>(below(job_.ranks)) : 0;
    const auto lane = static_cast<int>(below(job_.lanes));
    // NCCL adds in an order of its own.
    const bool is_nccls = algorithm == kAuto || algorithm == kNccl;
    return {{collective, op, algorithm, Compression::kNone, root, lane},
            dtype,
            count,
            Layout::kMixed,
            is_nccls ? Flavour::kExact : Flavour::kSpecial,
            false,
            static_cast<unsigned>(below(1000000))};
  }

  // In turn: any order, one or two hardware queues, and one stream as late as it can be.
  stand_in::Policy policy() {
    stand_in::Policy policy{.seed = random_(), .held = true};
    if (++policies_ % 3 == 0) policy.hardware_queues = policies_ % 9 == 0 ? 2 : 1;
    if (policies_ % 3 == 1) {
      policy.starved = {static_cast<int>(below(job_.ranks)),
                        static_cast<int>(below(Rank::kOwnStreams + 2 * job_.lanes))};
    }
    return policy;
  }

 private:
  GpuJob job_;
  Random random_;
  size_t policies_ = job_.ranks;
};

template <typename Body>
void on_one_to_eight_ranks(Body body) {
  for (int ranks = 1; ranks <= 8; ++ranks) {
    const GpuJob job{
        .ranks = ranks, .lanes = 1 + (ranks + ranks / 5) % 4, .hosts = ranks > 4 ? 2 : 1};
    on_each_transport(job, [&](const Rank& rank) {
      Draws draws(job, ranks);
      body(rank, draws);
    });
  }
}

bool is_defined(DType dtype, ReduceOp op) {
  const bool adds = op == ReduceOp::kSum || op == ReduceOp::kAvg;
  return !is_bitwise(op) && kernels().reducer(dtype, op) != nullptr && (adds || !is_complex(dtype));
}

}  // namespace

TEST_CASE("every collective") {
  on_one_to_eight_ranks([](const Rank& rank, Draws& draws) {
    for (const Algorithm algorithm : kAlgorithms) {
      std::vector<Trial> trials;
      for (const Collective collective : kCollectives) {
        for (size_t type = 0; type < kDTypeNames.size(); ++type) {
          const auto dtype = static_cast<DType>(type);
          if (reduces(collective) && !is_reducible(dtype)) continue;
          auto op = static_cast<ReduceOp>(draws.below(kOpNames.size()));
          if (!reduces(collective) || !is_defined(dtype, op)) op = ReduceOp::kSum;
          const size_t bytes = 16 + draws.below(is_sharded(collective) ? 2000 : 5000);
          trials.push_back(draws.trial(collective, op, algorithm, dtype, bytes / size_of(dtype)));
        }
      }
      run_trials(rank, trials, draws.policy());
    }
  });
}

TEST_CASE("every op and size") {
  on_one_to_eight_ranks([](const Rank& rank, Draws& draws) {
    const size_t ranks = rank.size;
    for (const Algorithm algorithm : kAlgorithms) {
      std::vector<Trial> trials;
      for (const Collective collective : kCollectives) {
        // The last has enough tiles to reuse every slot.
        const size_t many = 256 * (is_sharded(collective) ? 9 : 9 * ranks) + 1;
        const bool averages = reduces(collective);
        for (const size_t count : {size_t{0}, size_t{1}, ranks - 1, 32 * ranks + 1, many}) {
          trials.push_back(draws.trial(collective, averages ? ReduceOp::kAvg : ReduceOp::kSum,
                                       algorithm, DType::kBFloat16, count));
        }
      }
      for (size_t op = 0; !is_bitwise(static_cast<ReduceOp>(op)); ++op) {
        trials.push_back(
            draws.trial(kAllReduce, static_cast<ReduceOp>(op), algorithm, DType::kFloat32, 301));
      }
      run_trials(rank, trials, draws.policy());
    }
  });
}

TEST_CASE("an all-reduce in halves") {
  on_one_to_eight_ranks([](const Rank& rank, Draws& draws) {
    std::vector<Trial> trials;
    for (const size_t count : {1, 32 * rank.size, 700, 2300 * rank.size + 5}) {
      for (const Algorithm algorithm : {kAuto, kRing, kDirect, kHierarchical, kNccl}) {
        const DType dtype = draws.below(2) == 0 ? DType::kFloat32 : DType::kBFloat16;
        trials.push_back(draws.trial(kAllReduce, ReduceOp::kAvg, algorithm, dtype, count));
        if (algorithm == kRing || algorithm == kNccl) continue;
        Trial& encoded = trials.emplace_back(trials.back());
        encoded.request.compression =
            std::array{Compression::kFp16, Compression::kInt8, Compression::kInt4}[draws.below(3)];
        encoded.has_residual = true;
      }
    }
    for (Trial& trial : trials) trial.request.half = Half::kReduceScatter;
    run_trials(rank, trials, draws.policy());
  });
}

TEST_CASE("compression") {
  on_one_to_eight_ranks([](const Rank& rank, Draws& draws) {
    for (const Compression codec :
         {Compression::kFp16, Compression::kBf16, Compression::kInt8, Compression::kInt4}) {
      std::vector<Trial> trials;
      for (const DType dtype :
           {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64}) {
        for (const size_t count : {0, 3, 700, 600 * rank.size + 5}) {
          const ReduceOp op = draws.below(2) == 0 ? ReduceOp::kSum : ReduceOp::kAvg;
          Trial& trial = trials.emplace_back(draws.trial(kAllReduce, op, kDirect, dtype, count));
          trial.request.compression = codec;
          if (shrinks(codec, dtype) && draws.below(2) == 0) trial.request.algorithm = kAuto;
          trial.has_residual = draws.below(3) != 0;
          trial.flavour = draws.below(2) == 0 ? Flavour::kRough : Flavour::kSpecial;
        }
      }
      run_trials(rank, trials, draws.policy());
    }
  });
  // More tensors in one tile than one launch takes.
  run_gpu_ranks({.tiny_tiles = false}, [](const Rank& rank) {
    std::vector<Trial> trials;
    for (const Compression codec : {Compression::kNone, Compression::kBf16, Compression::kInt8}) {
      trials.push_back({{.algorithm = kDirect, .compression = codec},
                        DType::kFloat32,
                        20000,
                        Layout::kLongList});
    }
    run_trials(rank, trials, {.held = true});
  });
}

TEST_CASE("the hierarchy on unequal hosts") {
  for (const std::vector<int>& placement :
       {std::vector{0, 0, 2, 2}, {0, 1, 0, 0}, {0, 1, 2, 2, 1, 0}, {0, 1, 1, 3, 1, 3, 1}}) {
    const GpuJob job{.ranks = static_cast<int>(placement.size()), .placement = placement};
    on_each_transport(job, [&](const Rank& rank) {
      Draws draws(job, job.ranks);
      std::vector<Trial> trials;
      // The larger ones reuse every slot, and need several windows.
      for (const size_t count : {5, 12001}) {
        for (const Collective collective : kCollectives) {
          const ReduceOp op = reduces(collective) ? ReduceOp::kAvg : ReduceOp::kSum;
          trials.push_back(draws.trial(collective, op, kHierarchical, DType::kFloat32,
                                       count / (is_sharded(collective) ? job.ranks : 1)));
        }
        for (const auto& [codec, dtype] : {std::pair(Compression::kInt8, DType::kFloat32),
                                           {Compression::kInt8, DType::kFloat16},
                                           {Compression::kInt4, DType::kBFloat16},
                                           {Compression::kFp16, DType::kFloat32},
                                           {Compression::kBf16, DType::kFloat64}}) {
          Trial& trial =
              trials.emplace_back(draws.trial(kAllReduce, ReduceOp::kAvg, kAuto, dtype, count));
          trial.request.compression = codec;
          trial.has_residual = draws.below(4) != 0;
          trial.flavour = draws.below(2) == 0 ? Flavour::kRough : Flavour::kSpecial;
        }
      }
      run_trials(rank, trials, draws.policy());
      REQUIRE(stand_in::tally(rank.index).native_collectives == 0);
    });
  }
}

// The last host's sum has a scale of its own, beyond those that one launch tells apart.
TEST_CASE("an average over many unequal hosts") {
  GpuJob job{.ranks = cuda::kernels::kDistinctScales + 3, .tiny_tiles = false};
  for (int rank = 0; rank < job.ranks; ++rank)
    job.placement.push_back(std::min(rank, job.ranks - 2));
  run_gpu_ranks(job, [&](const Rank& rank) {
    const Request request{kReduceScatter, ReduceOp::kAvg, kHierarchical};
    run_trials(rank, {{request, DType::kFloat32, 5}}, {.held = true});
  });
}

TEST_CASE("beyond the fusion buffer") {
  for (const int ranks : {1, 3, 4}) {
    const GpuJob job{.ranks = ranks};
    on_each_transport(job, [&](const Rank& rank) {
      Draws draws(job, ranks);
      run_trials(rank, {draws.trial(kAllReduce, ReduceOp::kSum, kNccl, DType::kInt32, 1)}, {});
      std::vector<Trial> trials;
      for (const Algorithm algorithm : {kNccl, kNccl, kNccl, kChain, kRing, kHalvingDoubling}) {
        const size_t elements = algorithm == kNccl ? 22000 : 5000;
        for (const Collective collective : kCollectives) {
          const size_t count = elements / (is_sharded(collective) ? ranks : 1) + draws.below(99);
          const ReduceOp op = reduces(collective) ? ReduceOp::kAvg : ReduceOp::kSum;
          trials.push_back(draws.trial(collective, op, algorithm, DType::kFloat64, count));
        }
      }
      for (const Compression codec : {Compression::kBf16, Compression::kInt8, Compression::kInt4}) {
        for (const size_t count : {9001, 9002, 9004, 9006}) {
          trials.push_back(
              draws.trial(kAllReduce, ReduceOp::kAvg, kDirect, DType::kFloat32, count));
          trials.back().request.compression = codec;
          trials.back().has_residual = true;
        }
      }
      // Each trial's own arena is all that may be allocated.
      const size_t before = stand_in::tally(rank.index).allocations;
      run_trials(rank, trials, draws.policy());
      REQUIRE(stand_in::tally(rank.index).allocations == before + trials.size());
    });
  }
}

// Summing first would overflow, and multiplying by 1/3 or 1/5 in the data type would miss the
// value.
TEST_CASE("averages keep their range") {
  for (const int ranks : {2, 3, 5}) {
    on_each_transport({.ranks = ranks}, [](const Rank& rank) {
      for (const auto& [dtype, value] : {std::pair(DType::kFloat16, 49152.0F),
                                         {DType::kBFloat16, 0x1p127F},
                                         {DType::kFloat32, 0x1p127F}}) {
        Bytes values(size_of(dtype));
        kernels().narrow(dtype, &value, 1, values.data());
        const DeviceBytes tensor(values);
        const auto operation = std::make_shared<Operation>();
        operation->call = call_of({.op = ReduceOp::kAvg}, dtype, {tensor.data(), values.size()});
        rank.gpu.submit(operation, {});
        rank.finish();
        check_same(dtype, tensor.read(), values, text(name(dtype), " on ", rank.size, " ranks"));
      }
    });
  }
}

TEST_CASE("auto keeps nans") {
  run_gpu_ranks({}, [](const Rank& rank) {
    std::vector<Trial> trials;
    for (const ReduceOp op : {ReduceOp::kMin, ReduceOp::kMax}) {
      trials.push_back(
          {{.op = op}, DType::kFloat32, 20000, Layout::kContiguous, Flavour::kSpecial});
    }
    run_trials(rank, trials, {.held = true});
    REQUIRE_MESSAGE(stand_in::tally(rank.index).native_collectives == 0,
                    "NCCL's min and max lose NaNs");
  });
}

TEST_CASE("product settings") {
  on_each_transport({.ranks = 3, .tiny_tiles = false}, [](const Rank& rank) {
    std::vector<Trial> trials;
    for (const Algorithm algorithm : {kChain, kRing, kHalvingDoubling}) {
      trials.push_back({{.algorithm = algorithm}, DType::kFloat32, 400001, Layout::kList});
    }
    trials.push_back({{.algorithm = kTree}, DType::kFloat64, 400001, Layout::kList});
    run_trials(rank, trials, {.held = true});
  });
  for (const Form& form : forms()) {
    for (const Collective collective : kCollectives) {
      const Topology topology{0, std::vector<int>(64)};
      const cuda::Settings settings{0, topology};
      const size_t slots = cuda::lower(form, {collective}, topology, {}).slots;
      const size_t in_arena =
          cuda::lower(form, {collective}, topology, {.by_peers = true}).arena_slots;
      constexpr size_t kTile = size_t{128} << 10U;
      REQUIRE_MESSAGE(
          (slots * kTile <= settings.scratch_bytes && in_arena * kTile <= settings.arena_bytes),
          text(name(form.algorithm), " leaves 64 ranks tiles of less than 128 KiB"));
    }
  }
}

// Only the kernels' last blocks run, so only the last pages of the mapping come to exist.
TEST_CASE("indices beyond 32 bits") {
  namespace gpu = cuda::kernels;
  constexpr size_t kBytes = (size_t{1} << 32U) + (size_t{1} << 20U);
  constexpr size_t kSeen = 256;
  auto* from = static_cast<std::byte*>(mmap(nullptr, 2 * kBytes, PROT_READ | PROT_WRITE,
                                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  REQUIRE_MESSAGE(from != MAP_FAILED, "no address space");
  std::byte* to = from + kBytes;
  const auto ends_with = [&](int value) {
    stand_in::finish();
    return std::count(to + kBytes - kSeen, to + kBytes, std::byte(value)) == kSeen;
  };
  stand_in::reset({.last_blocks = 1});
  gpu::preload();
  std::fill_n(from + kBytes - kSeen, kSeen, std::byte{5});
  const gpu::Copy one{from, to, kBytes};
  gpu::copy({&one, 1}, {}, nullptr);
  REQUIRE_MESSAGE(ends_with(5), "copy");
  gpu::reduce({DType::kUInt8, ReduceOp::kSum, {2, 0, from}, to, to, kBytes, {}}, nullptr);
  REQUIRE_MESSAGE(ends_with(10), "reduce");
  const Span rows{from, kBytes, kBytes / 2, {{2, kBytes / 2}}};
  gpu::copy_strided(gpu::Direction::kFuse, rows, 0, kBytes, to, nullptr);
  REQUIRE_MESSAGE(ends_with(5), "strided copy");
  munmap(from, 2 * kBytes);
}

}  // namespace bucketline::testing
