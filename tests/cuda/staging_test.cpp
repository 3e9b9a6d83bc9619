// Calls that pass through pinned memory and the host's engine.
#include <doctest/doctest.h>

#include <chrono>
#include <thread>

#include "mishaps.h"
#include "seeded.h"
#include "trial.h"

namespace bucketline::testing {
namespace {

using enum Algorithm;
using enum Collective;

// With the tests' tiny slots, this many floats make more pieces than there are slots.
constexpr size_t kManyPieces = 45'000;

// One GPU a host, equal hosts, unequal ones whose ranks alternate, and NCCL within the hosts.
template <typename Body>
void on_each_cluster(Body body) {
  const std::vector<std::vector<int>> clusters = {
      {0, 1}, {0, 1, 2}, {0, 0, 2, 2}, {0, 1, 0, 3, 0}, {0, 1, 0}};
  for (const std::vector<int>& hosts : clusters) {
    const bool by_nccl = hosts == clusters.back();
    GpuJob job{.ranks = static_cast<int>(hosts.size()), .placement = hosts, .over_tcp = true};
    if (by_nccl) job.transport = cuda::TransportChoice::kNccl;
    if (!by_nccl) job.ranks_without_nccl = {0};
    if (hosts.size() == 5) job.first_slots = cuda::SlotKind::kHost;
    job.hardware[1].reads_host_early_up_to = size_t{64} << 10U;
    run_gpu_ranks(job, [&](const Rank& rank) {
      Random random = seeded(hosts.size());
      const auto run = [&](std::vector<Trial> trials) {
        for (Trial& trial : trials) {
          if (trial.layout == Layout::kContiguous) trial.layout = Layout::kMixed;
          trial.flavour = Flavour::kSpecial;
          trial.seed = random() % 1000000;
          if (is_rooted(trial.request.collective))
            trial.request.root = static_cast<int>(random() % rank.size);
        }
        const bool is_serial = random() % 2 == 0;
        run_trials(rank, trials,
                   {.seed = random(),
                    .hardware_queues = is_serial ? 1 : SIZE_MAX,
                    .held = true,
                    .waits_stall_the_device = is_serial});
      };
      body(rank, run);
      REQUIRE(stand_in::tally(rank.index).communicators == (by_nccl ? 1 : 0));
    });
  }
}

}  // namespace

TEST_CASE("staged collectives give the host's bits") {
  on_each_cluster([](const Rank& rank, const auto& run) {
    for (const Algorithm algorithm :
         {kAuto, kChain, kRing, kTree, kHalvingDoubling, kDirect, kHierarchical}) {
      std::vector<Trial> trials;
      for (const Collective collective :
           {kAllReduce, kBroadcast, kReduce, kReduceScatter, kAllGather}) {
        const Request request{collective, reduces(collective) ? ReduceOp::kAvg : ReduceOp::kSum,
                              algorithm};
        trials.push_back({request, DType::kBFloat16, algorithm == kAuto ? 0U : 1U});
        trials.push_back({request, DType::kFloat32, 301});
        const size_t many = kManyPieces / 2 / (is_sharded(collective) ? rank.size : 1);
        trials.push_back({request, DType::kFloat64, many + 1});
      }
      run(trials);
    }
  });
}

TEST_CASE("staged compression and halves give the host's bits") {
  on_each_cluster([](const Rank& /*rank*/, const auto& run) {
    for (const Half half : {Half::kBoth, Half::kReduceScatter}) {
      std::vector<Trial> trials;
      for (const Compression codec :
           {Compression::kNone, Compression::kFp16, Compression::kInt8, Compression::kInt4}) {
        const bool is_exact = codec == Compression::kNone;
        for (const Algorithm algorithm : {kAuto, is_exact ? kRing : kDirect}) {
          const Request request{kAllReduce, ReduceOp::kAvg, algorithm, codec, 0, 0, half};
          trials.push_back({request, DType::kBFloat16, 700});
          trials.push_back({request, DType::kFloat32, 3});
          trials.push_back({request, DType::kFloat32, kManyPieces / 2, Layout::kList});
          trials.back().has_residual = !is_exact;
        }
      }
      run(trials);
    }
  });
}

TEST_CASE("calls without kernels are staged on one host too") {
  for (const GpuJob& job :
       {GpuJob{.ranks = 1, .over_tcp = true}, GpuJob{.ranks = 3, .over_tcp = true},
        GpuJob{.ranks = 4, .hosts = 2, .over_tcp = true}}) {
    run_gpu_ranks(job, [](const Rank& rank) {
      std::vector<Trial> trials;
      for (const size_t count : {size_t{0}, size_t{5}, kManyPieces / 2}) {
        for (const Collective collective : {kGather, kScatter, kAllToAll}) {
          const int root = collective == kAllToAll ? 0 : rank.size - 1;
          trials.push_back({{.collective = collective, .root = root}, DType::kInt32, count});
        }
        trials.push_back({{.op = ReduceOp::kXor}, DType::kInt64, count, Layout::kMixed});
      }
      run_trials(rank, trials, {.held = true});
    });
  }
}

TEST_CASE("a staged call waits for nothing and pins nothing more") {
  run_gpu_ranks({.ranks = 4, .lanes = 2, .hosts = 2, .over_tcp = true}, [](const Rank& rank) {
    const auto on_lane = [](int lane, size_t count) {
      return Trial{{.lane = lane}, DType::kFloat32, count};
    };
    run_trials(rank, {on_lane(0, 1), on_lane(1, 1)}, {});
    rank.together([] { stand_in::set_policy({.held = true}); });
    const size_t pinned = stand_in::tally(rank.index).pinned_bytes;
    const stand_in::Tally spent = spent_on(rank, on_lane(1, 4 * kManyPieces));
    REQUIRE((spent.blocking_calls == 0 && spent.allocations == 0 && spent.pinned_bytes == pinned));
    // With a short queue the caller does block, and the host must have the call by then.
    run_trials(rank, {on_lane(0, kManyPieces), on_lane(1, kManyPieces)}, {.queue_depth = 8});
  });
}

TEST_CASE("every counter of a staged call matters") {
  run_gpu_ranks({.hosts = 2, .over_tcp = true}, [](const Rank& rank) {
    Trial trial{{}, DType::kInt32, 100};
    run_trials(rank, {trial}, {.held = true});
    // Rank 0's stream writes one counter and waits on the other. Rank 1 comes too late for it.
    ++trial.seed;
    TrialRun run(trial, rank);
    run.run_on_host();
    rank.together([] { stand_in::drop_value_operation(0, 1); });
    for (const int turn : {0, 1}) {
      if (rank.index == turn) {
        run.submit(rank.stream);
        run.collect(rank.stream);
        cudaStreamSynchronize(rank.stream);
      }
      rank.together([] {});
    }
    REQUIRE(complaint_of([&] { run.compare(); }).empty() == (rank.index == 1));
  });
}

TEST_CASE("a failure ends a staged call's waits and names the rank") {
  using enum FailureKind;
  for (const FailureKind kind : {kPeer, kMismatch, kTimeout}) {
    for (const int hosts : {2, 4}) {
      run_gpu_ranks({.ranks = 4, .hosts = hosts, .over_tcp = true}, [&](const Rank& rank) {
        run_trials(rank, {{{}, DType::kFloat32, 1}}, {});
        const bool is_culprit = rank.index == 3;
        TrialRun first({{}, DType::kFloat32, kManyPieces + (is_culprit ? 1 : 0)}, rank);
        TrialRun second({{.collective = kAllToAll}, DType::kFloat32, kManyPieces}, rank);
        rank.gpu.catch_up({});
        rank.together([] {});
        if (is_culprit && kind == kPeer) return;
        if (kind == kTimeout) rank.host.set_timeout(1.5);
        const Failure failure = failure_of([&] {
          while (is_culprit && kind == kTimeout && !rank.host.failure()) {
            std::this_thread::sleep_for(std::chrono::milliseconds(10));
          }
          for (TrialRun* run : {&first, &second}) run->submit(rank.stream);
          for (TrialRun* run : {&first, &second}) run->collect(rank.stream);
          rank.gpu.catch_up({});
        });
        REQUIRE_MESSAGE((failure.kind == kind && failure.ranks == std::vector{3}), failure.message);
        REQUIRE_MESSAGE(cudaStreamSynchronize(rank.stream) == cudaSuccess, "a stream still waits");
        rank.gpu.close(false, {});
        REQUIRE((first.is_let_go() && second.is_let_go()));
      });
    }
  }
}

TEST_CASE("pinned memory that cannot be had is named") {
  run_gpu_ranks(
      {.hosts = 2, .tiny_tiles = false, .hardware = {{1, {.can_pin = false}}}, .over_tcp = true},
      [](const Rank& rank) {
        TrialRun run({{}, DType::kFloat32, 1}, rank);
        const Failure failure = failure_of([&] {
          run.submit(rank.stream);
          rank.gpu.catch_up({});
        });
        REQUIRE_MESSAGE((failure.ranks == std::vector{1} &&
                         failure.message.find("pin the 17 MiB") != std::string::npos),
                        failure.message);
        rank.gpu.close(false, {});
      });
}

}  // namespace bucketline::testing
