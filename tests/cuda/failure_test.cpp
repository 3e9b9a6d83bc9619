// Failures on the GPU path, judged by the host's own control path.
#include <doctest/doctest.h>

#include <chrono>
#include <optional>
#include <thread>

#include "mishaps.h"
#include "trial.h"

namespace bucketline::testing {
namespace {

constexpr int kCulprit = 3;

Trial ring_on_lane(int lane, size_t count = 1000) {
  return {{.algorithm = Algorithm::kRing, .lane = lane}, DType::kFloat32, count, Layout::kList};
}

enum class Fault : uint8_t { kLeaves, kNeverCalls, kOtherCount, kNcclError, kSilentNetwork };

// Both lanes have work pending when the fault strikes.
void expect_verdict(Fault fault, FailureKind kind, const std::vector<int>& ranks, const char* words,
                    GpuJob job = {}) {
  job.ranks = 5;
  job.lanes = 2;
  run_gpu_ranks(job, [&](const Rank& rank) {
    run_trials(rank, {ring_on_lane(0), ring_on_lane(1)}, {});
    const bool is_culprit = rank.index == kCulprit;
    TrialRun first(ring_on_lane(0, is_culprit && fault == Fault::kOtherCount ? 999 : 1000), rank);
    TrialRun second(ring_on_lane(1), rank);
    rank.gpu.catch_up({});
    rank.together([&] {
      if (fault >= Fault::kNcclError) stand_in::break_network(kCulprit, fault == Fault::kNcclError);
      if (fault == Fault::kSilentNetwork)
        stand_in::set_hardware(kCulprit, {.loses_counter_writes = true});
    });
    if (is_culprit && fault == Fault::kLeaves) return;
    if (kind == FailureKind::kTimeout) rank.host.set_timeout(1.5);
    const double start = now();
    const Failure failure = failure_of([&] {
      if (is_culprit && fault == Fault::kNeverCalls) {
        while (!rank.host.failure()) std::this_thread::sleep_for(std::chrono::milliseconds(10));
      }
      first.submit(rank.stream);
      second.submit(rank.stream);
      first.collect(rank.stream);
      second.collect(rank.stream);
      rank.gpu.catch_up({});
    });
    REQUIRE_MESSAGE((failure.kind == kind && failure.ranks == ranks &&
                     failure.message.find(words) != std::string::npos),
                    failure.message);
    REQUIRE_MESSAGE(now() - start < 15, "the verdict came from the timeout");
    // Nobody has closed anything, so only the watchdog can have freed the stream.
    REQUIRE_MESSAGE(cudaStreamSynchronize(rank.stream) == cudaSuccess, "a lane was not aborted");
    REQUIRE(failure_of([&] { rank.gpu.wait(first.operation(), rank.stream, {}); }).message ==
            failure.message);
    REQUIRE(failure_of([&] { rank.gpu.is_completed(second.operation()); }).message ==
            failure.message);
    REQUIRE(failure_of([&] { first.submit(rank.stream); }).message == failure.message);
    rank.gpu.close(false, {});
    REQUIRE((first.is_let_go() && second.is_let_go()));
    // Ranks that disagree on a size are what the stand-in is built to complain of.
    if (fault == Fault::kOtherCount)
      rank.together([] { thrown_by<std::logic_error>(stand_in::finish); });
  });
}

// Returns whether there was a call with that number.
bool fail_one_call(size_t number) {
  HastySupervisor supervisor;
  bool struck = false;
  run_gpu_ranks({.lanes = 2, .supervisor = &supervisor}, [&](const Rank& rank) {
    TrialRun first(ring_on_lane(0, 300), rank);
    TrialRun second({{.lane = 1}, DType::kInt32, 10}, rank);
    const size_t before = stand_in::tally(0).calls;
    rank.together([&] {
      stand_in::set_policy({});
      stand_in::fail_call(0, number);
    });
    const auto error = thrown_by<std::exception>([&] {
      for (TrialRun* run : {&first, &second}) run->submit(rank.stream);
      for (TrialRun* run : {&first, &second}) run->collect(rank.stream);
      rank.gpu.catch_up({});
    });
    if (rank.index == 0) {
      struck = stand_in::tally(0).calls > before + number;
      REQUIRE_MESSAGE(error.has_value() == struck,
                      text("the error of call ", number, " was swallowed"));
      REQUIRE((!struck || supervisor.failure().value_or(Failure{}).message.find("injected") !=
                              std::string::npos));
      rank.introductions.cancel();
    }
    thrown_by<Error>([&] { rank.gpu.close(false, {}); });
    REQUIRE_MESSAGE((first.is_let_go() && second.is_let_go()),
                    text("the device hangs after call ", number, " failed"));
  });
  return struck;
}

}  // namespace

TEST_CASE("bad arguments") {
  run_gpu_ranks({}, [](const Rank& rank) {
    const auto refuses = [&](const Trial& trial, const char* words) {
      TrialRun run(trial, rank);
      const auto error = thrown_by<std::invalid_argument>([&] { run.submit(rank.stream); });
      REQUIRE_MESSAGE((error && std::string(error->what()).find(words) != std::string::npos),
                      text(words));
    };
    if (rank.index == 0) {
      refuses({{.compression = Compression::kInt8}, DType::kInt32, 4}, "floating-point");
      stand_in::set_capturing(0, true);
      refuses({{}, DType::kFloat32, 4}, "CUDA graph");
      stand_in::set_capturing(0, false);
    }
    run_trials(rank, {ring_on_lane(0)}, {});
  });
}

TEST_CASE("names the rank") {
  using enum FailureKind;
  expect_verdict(Fault::kLeaves, kPeer, {kCulprit}, "exited or closed");
  expect_verdict(Fault::kNeverCalls, kTimeout, {kCulprit}, "has not made the call");
  expect_verdict(Fault::kOtherCount, kMismatch, {kCulprit}, "rank 3 has count=999");
  expect_verdict(Fault::kNcclError, kOther, {kCulprit}, "injected NCCL error");
  expect_verdict(Fault::kSilentNetwork, kTimeout, {}, "no data moves");
}

TEST_CASE("names the rank over the peer transport") {
  using enum FailureKind;
  const GpuJob on_device = GpuJob{}.by_peers();
  const GpuJob on_two_hosts = GpuJob{.hosts = 2}.by_peers(cuda::SlotKind::kHost);
  expect_verdict(Fault::kLeaves, kPeer, {kCulprit}, "exited or closed", on_device);
  expect_verdict(Fault::kNeverCalls, kTimeout, {kCulprit}, "has not made the call", on_two_hosts);
  expect_verdict(Fault::kOtherCount, kMismatch, {kCulprit}, "rank 3 has count=999", on_device);
  expect_verdict(Fault::kNcclError, kOther, {kCulprit}, "injected NCCL error", on_two_hosts);
  expect_verdict(Fault::kSilentNetwork, kTimeout, {}, "no data moves", on_device);
}

// Sums and maxima fit together on the device, so nothing stalls.
TEST_CASE("a mismatch that the device finishes is named") {
  for (const bool asks : {true, false}) {
    run_gpu_ranks({.ranks = 3}, [&](const Rank& rank) {
      const Trial sum{{.algorithm = Algorithm::kRing}, DType::kFloat32, 8};
      Trial odd = sum;
      if (rank.index == 1) odd.request.op = ReduceOp::kMax;
      TrialRun usual(sum, rank);
      TrialRun unusual(odd, rank);
      rank.together([] { stand_in::set_policy({}); });
      const Failure failure = failure_of([&] {
        for (int call = 0; call < 20; ++call) (call == 6 ? unusual : usual).submit(rank.stream);
        if (asks) return rank.gpu.catch_up({});
        for (const double end = now() + 30; now() < end;) {
          rank.gpu.is_completed(usual.operation());
          std::this_thread::sleep_for(std::chrono::milliseconds(10));
        }
      });
      REQUIRE((failure.kind == FailureKind::kMismatch && failure.ranks == std::vector{1}));
      REQUIRE(failure.message ==
              "the ranks disagree on call 7 of GPU lane 0 (all_reduce): rank 1 "
              "has op=max; ranks 0, 2 have op=sum");
      rank.gpu.close(false, {});
    });
  }
}

// The host runs ahead of a stuck device until CUDA blocks it, and only an abort can free it then.
TEST_CASE("aborts behind a full queue") {
  on_each_transport({}, [](const Rank& rank) {
    const Trial trial{{}, DType::kInt32, 4};
    run_trials(rank, {trial}, {.queue_depth = 20});
    TrialRun run(trial, rank);
    rank.together([] {
      stand_in::break_network(1, false);
      stand_in::set_hardware(1, {.loses_counter_writes = true});
    });
    rank.host.set_timeout(0.5);
    const Failure failure = failure_of([&] {
      for (int call = 0; call < 100; ++call) run.submit(rank.stream);
    });
    REQUIRE_MESSAGE(failure.kind == FailureKind::kTimeout, failure.message);
  });
}

// The device hangs, and a first load waits for it under the context's lock. That happens inside
// NCCL, so the thread also holds whatever guards the communicator.
TEST_CASE("aborts while a thread holds the context") {
  for (const int version : {22707, 22809}) {
    stand_in::set_versions(version, CUDART_VERSION);
    run_gpu_ranks({}, [](const Rank& rank) {
      const Trial trial{{}, DType::kInt32, 4};
      run_trials(rank, {trial}, {});
      TrialRun first(trial, rank);
      TrialRun second(trial, rank);
      rank.together([] { stand_in::break_network(1, false); });
      rank.host.set_timeout(0.5);
      const Failure failure = failure_of([&] {
        first.submit(rank.stream);
        stand_in::load_kernel_in_next_launch(rank.index);
        second.submit(rank.stream);
        rank.gpu.catch_up({});
      });
      REQUIRE_MESSAGE(failure.kind == FailureKind::kTimeout, failure.message);
      cudaStreamSynchronize(rank.stream);
      rank.gpu.close(false, {});
    });
  }
}

// A caller may read its last result without asking again, so close() is its last chance to hear.
TEST_CASE("close reports a spoilt call") {
  run_gpu_ranks({}, [](const Rank& rank) {
    run_trials(rank, {ring_on_lane(0)}, {.held = true});
    TrialRun run(ring_on_lane(0), rank);
    run.submit(rank.stream);
    run.collect(rank.stream);
    rank.together([] { stand_in::break_network(1, true); });
    cudaStreamSynchronize(rank.stream);
    REQUIRE(failure_of([&] { rank.gpu.close(false, {}); }).ranks == std::vector{1});
    REQUIRE(run.is_let_go());
    REQUIRE(failure_of([&] { run.submit(rank.stream); }).message == "the communicator is closed");
  });
}

// Rank 1 has room for our part of a second lane, but not for NCCL's.
TEST_CASE("a lane that does not fit is left out") {
  run_gpu_ranks({.ranks = 3, .lanes = 2}, [](const Rank& rank) {
    rank.together([] { stand_in::limit_memory(1, stand_in::kCommunicatorBytes * 3 / 2); });
    run_trials(rank, {ring_on_lane(1), ring_on_lane(0), ring_on_lane(1)}, {});
    REQUIRE_MESSAGE(stand_in::tally(rank.index).communicators == 1, "a rank made a second lane");
    rank.gpu.catch_up({});
  });
}

TEST_CASE("a second lane needs the launch order to bind") {
  run_gpu_ranks({.lanes = 2, .orders_launches = false}, [](const Rank& rank) {
    run_trials(rank, {ring_on_lane(1), ring_on_lane(0), ring_on_lane(1)}, {});
    REQUIRE(stand_in::tally(rank.index).communicators == 1);
    REQUIRE(rank.warnings.size() == 1);
    REQUIRE(rank.warnings[0].find("NCCL_LAUNCH_ORDER_IMPLICIT=1") != std::string::npos);
  });
}

TEST_CASE("a first lane that does not fit names the rank") {
  run_gpu_ranks({.ranks = 3}, [](const Rank& rank) {
    TrialRun run(ring_on_lane(0), rank);
    rank.together([] { stand_in::limit_memory(1, 1000); });
    const Failure failure = failure_of([&] { run.submit(rank.stream); });
    REQUIRE_MESSAGE(
        (failure.ranks == std::vector{1} && failure.message.find("no room") != std::string::npos),
        failure.message);
  });
}

// Neither NCCL nor an arena is freed until rank 1 closes too, and that must not hold up rank 0's
// farewell.
TEST_CASE("close does not wait for late ranks") {
  on_each_transport({}, [](const Rank& rank) {
    run_trials(rank, {ring_on_lane(0)}, {.destroy_waits_for_peers = true});
    rank.together([] {});  // every rank has freed the buffers of its trial
    if (rank.index == 0) {
      const size_t before = stand_in::live_objects();
      const double start = now();
      rank.gpu.close(false, {});
      REQUIRE(now() < start + 4);
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      // It may have let go of rank 1's counters and slots.
      REQUIRE(stand_in::live_objects() >= before - (rank.route.slots ? 2 : 0));
    }
    rank.together([] {});
  });
}

TEST_CASE("any call may fail") {
  size_t calls = 0;
  while (fail_one_call(calls)) ++calls;
  REQUIRE_MESSAGE(calls > 30, text("set-up and two collectives made only ", calls, " calls"));
}

}  // namespace bucketline::testing
