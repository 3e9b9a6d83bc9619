// Which way the ranks choose between their GPUs, and how they fall back together.
#include <doctest/doctest.h>

#include <atomic>

#include "mishaps.h"
#include "trial.h"

namespace bucketline::testing {
namespace {

using cuda::SlotKind;
using Words = std::vector<std::string>;

constexpr std::optional<SlotKind> kByNccl;

Trial sum_on_lane(int lane, Algorithm algorithm = Algorithm::kAuto) {
  return {{.algorithm = algorithm, .lane = lane}, DType::kInt32, 3000, Layout::kList};
}

void require_words(const std::string& message, const Words& words) {
  REQUIRE_MESSAGE(message.empty() == words.empty(), message);
  for (const std::string& each : words) {
    REQUIRE_MESSAGE(message.find(each) != std::string::npos, message);
  }
}

// All ranks must end up on `slots` for the same reasons, with right results.
void expect_route(GpuJob job, std::optional<SlotKind> slots, const Words& reasons = {}) {
  job.ranks = 3;
  job.lanes = 2;
  run_gpu_ranks(job, [&](const Rank& rank) {
    run_trials(rank, {sum_on_lane(0)}, {});
    REQUIRE_MESSAGE(rank.route.slots == slots, rank.route.fallback_cause);
    require_words(rank.route.fallback_cause, reasons);
    for (const std::string& theirs : rank.meeting.exchange(rank.index, rank.route.fallback_cause)) {
      REQUIRE(theirs == rank.route.fallback_cause);
    }
    run_trials(rank, {sum_on_lane(1), sum_on_lane(0)}, {});
    REQUIRE_MESSAGE((rank.route.slots == slots && rank.route.fallback_cause.empty()),
                    "the second lane tried again what had failed");
    const bool needs_nccl = !slots || job.hosts > 1;
    REQUIRE(stand_in::tally(rank.index).communicators == (needs_nccl ? 2 : 0));
  });
}

void expect_refusal(const GpuJob& job, const Words& words) {
  run_gpu_ranks(job, [&](const Rank& rank) {
    TrialRun run(sum_on_lane(0), rank);
    require_words(failure_of([&] { run.submit(rank.stream); }).message, words);
  });
}

GpuJob peers_where_rank_1_has(const stand_in::Hardware& hardware) {
  return GpuJob{.hardware = {{1, hardware}}}.by_peers();
}

// Returns whether there was a call with that number.
bool fail_one_call_of_peers(size_t number, bool spares_the_test) {
  HastySupervisor supervisor;
  std::atomic<bool> struck = false;
  const GpuJob job{.supervisor = &supervisor, .seconds_for_patterns = spares_the_test ? 30 : 0.3};
  run_gpu_ranks(job.by_peers(), [&](const Rank& rank) {
    if (spares_the_test) run_trials(rank, {sum_on_lane(0)}, {});
    TrialRun run({{.algorithm = Algorithm::kRing}, DType::kInt32, 4}, rank);
    run.run_on_host();
    const size_t before = stand_in::tally(0).calls;
    rank.together([&] {
      stand_in::set_policy({});
      stand_in::fail_call(0, number);
    });
    const auto error = thrown_by<std::exception>([&] {
      run.submit(rank.stream);
      run.collect(rank.stream);
      rank.gpu.catch_up({});
    });
    cudaStreamSynchronize(rank.stream);
    if (rank.index == 0) {
      struck = stand_in::tally(0).calls > before + number;
      const std::string told = rank.route.fallback_cause +
                               (error ? supervisor.failure().value_or(Failure{}).message : "");
      REQUIRE_MESSAGE(struck == (told.find("injected") != std::string::npos), told);
      if (error) rank.introductions.cancel();
    }
    if (!supervisor.failure()) run.compare();
    thrown_by<Error>([&] { rank.gpu.close(false, {}); });
    REQUIRE_MESSAGE(run.is_let_go(), text("the device hangs after call ", number, " failed"));
  });
  return struck;
}

}  // namespace

TEST_CASE("auto takes nccl where it serves") {
  const std::map<int, stand_in::Hardware> sharing = {{2, {.same_gpu_as = 0}}};
  expect_route({}, kByNccl);
  expect_route({.hardware = sharing}, SlotKind::kDevice);
  expect_route({.ranks_without_nccl = {1}}, SlotKind::kDevice);
  expect_route({.transport = cuda::TransportChoice::kNccl, .hardware = sharing}, kByNccl);
  expect_route({.hardware = sharing, .has_nccl_hosts = true}, kByNccl);
  expect_route({.hardware = {{2, {.same_gpu_as = 0, .is_slice = true}}}}, kByNccl);
  // NCCL compares GPUs only within a host.
  expect_route({.hosts = 2, .hardware = {{1, {.same_gpu_as = 0}}}}, kByNccl);
}

TEST_CASE("peers leave to nccl what is between hosts") {
  expect_route(GpuJob{.hosts = 2}.by_peers(), SlotKind::kDevice);
  expect_route(GpuJob{.hosts = 3}.by_peers(), kByNccl);
  expect_refusal({.ranks = 3, .hosts = 2, .ranks_without_nccl = {2}},
                 {"several hosts needs NCCL, but on rank 2, NCCL is missing"});
  expect_refusal({.ranks = 3, .hosts = 2, .hardware = {{2, {.same_gpu_as = 0}}}},
                 {"several hosts needs NCCL, but ranks 0 and 2 share a GPU"});
}

TEST_CASE("peers start nccl only when it is asked for") {
  run_gpu_ranks(GpuJob{}.by_peers(), [](const Rank& rank) {
    run_trials(rank, {sum_on_lane(0)}, {});
    REQUIRE((rank.route.nccl_serves && stand_in::tally(rank.index).communicators == 0));
    run_trials(rank, {sum_on_lane(0), sum_on_lane(0, Algorithm::kNccl), sum_on_lane(0)}, {});
    REQUIRE(stand_in::tally(rank.index).native_collectives == 1);
  });
  run_gpu_ranks({.ranks_without_nccl = {0, 1}}, [](const Rank& rank) {
    TrialRun run(sum_on_lane(0, Algorithm::kNccl), rank);
    require_words(complaint_of([&] { run.submit(rank.stream); }), {"'nccl' cannot run"});
    run_trials(rank, {sum_on_lane(0)}, {});
    REQUIRE(!rank.route.nccl_serves);
  });
  run_gpu_ranks({.hardware = {{1, {.same_gpu_as = 0}}}}, [](const Rank& rank) {
    run_trials(rank, {sum_on_lane(0)}, {});
    REQUIRE(!rank.route.nccl_serves);
    TrialRun run(sum_on_lane(0, Algorithm::kNccl), rank);
    require_words(failure_of([&] { run.submit(rank.stream); }).message,
                  {"algorithm 'nccl' needs NCCL, but ranks 0 and 1 share a GPU"});
  });
}

TEST_CASE("falls back to host slots") {
  expect_route(peers_where_rank_1_has({.has_peer_access = false}), SlotKind::kHost,
               {"Device slots failed: on rank 1,", "rank 0's GPU: peer access is not supported"});
  expect_route(peers_where_rank_1_has({.loses_peer_writes_from = 0}), SlotKind::kHost,
               {"on rank 0, a pattern from rank 1 did not arrive"});
  GpuJob refusing = peers_where_rank_1_has({.copies_only_from_malloc = true});
  refusing.seconds_for_patterns = 4;  // for which the others wait for rank 1's pattern
  expect_route(refusing, SlotKind::kHost, {"Device slots failed"});
  // Only the test's very last copy is lost, over a slot that holds an earlier pattern.
  expect_route(peers_where_rank_1_has({.loses_peer_writes_from = 63}), SlotKind::kHost,
               {"on rank 0, a pattern from rank 1 did not arrive"});
  expect_route(peers_where_rank_1_has({.delays_remote_writes = true}), SlotKind::kHost,
               {"on rank 1, a pattern from rank"});
  expect_route(peers_where_rank_1_has({.delays_remote_writes = true, .can_flush = true}),
               SlotKind::kDevice);

  GpuJob two_hosts = peers_where_rank_1_has({});
  two_hosts.hosts = 2;
  two_hosts.hardware[2].has_peer_access = false;
  expect_route(two_hosts, SlotKind::kHost, {"on rank 2,"});
}

TEST_CASE("falls back to nccl") {
  expect_route(peers_where_rank_1_has({.has_stream_values = false}), kByNccl,
               {"Device slots failed", "Host slots failed: on rank 1, the driver has no cuStream"});
  expect_route(peers_where_rank_1_has({.has_peer_access = false, .reads_host_early_up_to = 1024}),
               kByNccl, {"Host slots failed: on rank 1, a pattern from rank"});
  GpuJob silent = peers_where_rank_1_has({.loses_counter_writes = true});
  silent.seconds_for_patterns = 0.2;
  expect_route(silent, kByNccl,
               {"Host slots failed: on rank 0,", "within 0.2 s, waiting for rank"});
  silent.ranks_without_nccl = {0};
  expect_refusal(silent, {"cannot reach each other", "waiting for rank 1", "NCCL is missing"});
}

TEST_CASE("a rank that leaves during the test of the pairs is named") {
  run_gpu_ranks(peers_where_rank_1_has({.loses_counter_writes = true}), [](const Rank& rank) {
    TrialRun run(sum_on_lane(0), rank);
    std::jthread leaving;
    if (rank.index == 1) {
      leaving = std::jthread([&] {
        while (stand_in::tally(0).value_operations == 0) std::this_thread::yield();
        rank.host.abort("was killed");
      });
    }
    const double start = now();
    REQUIRE(failure_of([&] { run.submit(rank.stream); }).ranks == std::vector{1});
    REQUIRE_MESSAGE(now() < start + 15, "only the deadline ended the test");
  });
}

TEST_CASE("any call of the peer transport may fail") {
  // The set-up, and the first rounds of its test.
  for (size_t call = 0; call < 20; ++call) REQUIRE(fail_one_call_of_peers(call, false));
  size_t calls = 0;
  while (fail_one_call_of_peers(calls, true)) ++calls;
  REQUIRE_MESSAGE(calls > 12, text("a collective made only ", calls, " calls"));
}

}  // namespace bucketline::testing
