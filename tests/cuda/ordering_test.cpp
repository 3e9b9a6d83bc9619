// What the executor asks of streams and events, and that the tests would notice if it asked less.
#include <doctest/doctest.h>

#include <atomic>
#include <stdexcept>

#include "mishaps.h"
#include "trial.h"

namespace bucketline::testing {
namespace {

using enum Algorithm;

// Runs a trial with one wait of one device left out, or none, and tells whether any rank saw a
// wrong result under some order of the streams.
bool goes_wrong(const Rank& rank, const Trial& trial, int victim, std::optional<size_t> wait) {
  bool wrong = false;
  for (int starved = 0; starved <= Rank::kKernelStream && !wrong; ++starved) {
    // New data each time, or what the last run left in the scratch would be right again.
    Trial fresh = trial;
    fresh.seed = static_cast<unsigned>(stand_in::tally(victim).calls);
    rank.together([&] {
      if (wait) stand_in::drop_event_wait(victim, *wait);
    });
    const std::string complaint = complaint_of(
        [&] { run_trials(rank, {fresh}, {.starved = {{victim, starved}}, .held = true}); });
    for (const std::string& seen : rank.meeting.exchange(rank.index, complaint))
      wrong |= !seen.empty();
  }
  return wrong;
}

void leave_out_each_wait(const Rank& rank, const Trial& trial) {
  for (int victim = 0; victim < rank.size; ++victim) {
    const size_t before = stand_in::tally(victim).event_waits;
    REQUIRE_MESSAGE(!goes_wrong(rank, trial, victim, std::nullopt), trial.describe());
    const size_t waits = (stand_in::tally(victim).event_waits - before) / (Rank::kKernelStream + 1);
    REQUIRE_MESSAGE(waits >= 2, "a call waits at least for its inputs, and its caller for it");
    for (size_t wait = 0; wait < waits; ++wait) {
      REQUIRE_MESSAGE(goes_wrong(rank, trial, victim, wait),
                      text("nothing misses wait ", wait, " of ", waits, " on rank ", victim, " in ",
                           trial.describe()));
    }
    rank.together([] {});
  }
}

}  // namespace

TEST_CASE("every wait matters") {
  run_gpu_ranks({.ranks = 4}, [](const Rank& rank) {
    leave_out_each_wait(rank, {{.algorithm = kNccl}, DType::kInt32, 300, Layout::kList});
    for (const Algorithm algorithm : {kChain, kRing, kTree, kHalvingDoubling, kDirect}) {
      leave_out_each_wait(rank, {{.algorithm = algorithm}, DType::kInt32, 1536, Layout::kList});
    }
    leave_out_each_wait(rank, {{.compression = Compression::kBf16}, DType::kFloat32, 3072});
  });
}

TEST_CASE("hot path") {
  run_gpu_ranks({.ranks = 3, .lanes = 4, .tiny_tiles = false}, [](const Rank& rank) {
    const Trial lone{{}, DType::kInt32, 1000};
    const Trial list{{}, DType::kInt32, 1000, Layout::kList};
    const stand_in::Tally first = spent_on(rank, lone);
    REQUIRE_MESSAGE(first.communicators == 1, "lanes are made when they are first used");
    REQUIRE_MESSAGE(first.urgent_streams == Rank::kOwnStreams + 2,
                    "a lane's streams have the top priority");
    REQUIRE_MESSAGE(first.allocated_bytes < (size_t{128} << 20U) + 8192,
                    "a lane takes at most 128 MiB");
    REQUIRE_MESSAGE((first.launches == 0 && first.native_collectives == 1),
                    "a lone tensor goes to NCCL as it is");
    REQUIRE_MESSAGE(spent_on(rank, list).launches == 2, "one launch fuses, and one unfuses");
    const Trial average{
        {.op = ReduceOp::kAvg}, DType::kFloat32, 1000, Layout::kList, Flavour::kExact};
    REQUIRE_MESSAGE(spent_on(rank, average).launches == 2, "fusing scales, and unfusing divides");

    std::vector<Trial> trials = {lone, list};
    for (const Algorithm algorithm : {kChain, kRing, kTree, kHalvingDoubling, kDirect}) {
      trials.push_back({{.algorithm = algorithm}, DType::kFloat16, 1000, Layout::kMixed});
    }
    trials.push_back({{.compression = Compression::kInt8}, DType::kFloat32, 1000, Layout::kMixed});
    for (const Trial& trial : trials) {
      const stand_in::Tally spent = spent_on(rank, trial);
      REQUIRE_MESSAGE((spent.blocking_calls == 0 && spent.allocations == 0), trial.describe());
    }
  });
}

TEST_CASE("a group is reduced where it lies") {
  run_gpu_ranks({.ranks = 4}, [](const Rank& rank) {
    // Returns the launches of NCCL, and our own.
    const auto average = [&](size_t fuses_below) {
      const std::vector<float> own(15000, static_cast<float>(2 * rank.index));
      const DeviceBytes memory(own.size() * sizeof(float));
      auto operation = std::make_shared<Operation>();
      operation->call = call_of({.op = ReduceOp::kAvg}, DType::kFloat32);
      for (const size_t first : {40000, 0, 20000}) {
        operation->call.output.append(Span::contiguous(memory.data() + first, 19996));
      }
      operation->stream = rank.stream;
      rank.gpu.reduce_in_place(fuses_below);
      const stand_in::Tally before = stand_in::tally(rank.index);
      cuda::copy_async(memory.data(), own.data(), own.size() * sizeof(float), rank.stream);
      rank.gpu.submit(operation, {});
      rank.gpu.wait(*operation, rank.stream, {});
      std::vector<float> result(own.size());
      cuda::copy_async(result.data(), memory.data(), own.size() * sizeof(float), rank.stream);
      rank.finish();
      std::vector<float> expected(own.size(), 3);
      expected[4999] = expected[9999] = expected[14999] = own[0];
      REQUIRE(result == expected);
      const stand_in::Tally after = stand_in::tally(rank.index);
      return std::vector{after.nccl_launches - before.nccl_launches,
                         after.launches - before.launches};
    };
    REQUIRE_MESSAGE((average(19996) == std::vector<size_t>{1, 1}), "one pass divides");
    REQUIRE_MESSAGE((average(19997) == std::vector<size_t>{1, 2}), "one fuses, and one unfuses");
  });
}

TEST_CASE("a call leaves the thread's device as it was") {
  run_gpu_ranks({}, [](const Rank& rank) {
    auto operation = std::make_shared<Operation>();
    operation->call = call_of({}, DType::kFloat32);
    operation->stream = rank.stream;
    cuda::use_device(7);
    rank.gpu.submit(operation, {});
    rank.gpu.wait(*operation, rank.stream, {});
    int device = 0;
    cudaGetDevice(&device);
    cuda::use_device(rank.index);
    REQUIRE(device == 7);
    rank.finish();
  });
}

// A slow peer keeps rank 0's groups under way for long, and its kernels must run meanwhile. They
// could not if every group waited for the kernels just before it.
TEST_CASE("kernels overlap messages") {
  for (const Algorithm algorithm : {kChain, kRing, kTree, kHalvingDoubling, kDirect}) {
    run_gpu_ranks({.ranks = 4}, [&](const Rank& rank) {
      run_trials(rank, {{{.algorithm = algorithm}, DType::kFloat32, 8192}},
                 {.starved = {{1, Rank::kLaneStream}}, .held = true});
      REQUIRE_MESSAGE((rank.index != 0 || stand_in::tally(0).overlapped_launches > 0),
                      text(name(algorithm)));
    });
  }
}

TEST_CASE("lanes are independent") {
  run_gpu_ranks({.lanes = 2}, [](const Rank& rank) {
    const Trial slow{{.algorithm = kRing, .lane = 0}, DType::kFloat32, 1000};
    const Trial quick{{.algorithm = kRing, .lane = 1}, DType::kFloat32, 1000};
    run_trials(rank, {slow, quick}, {.starved = {{0, Rank::kLaneStream}}, .held = true});
    TrialRun first(slow, rank);
    TrialRun second(quick, rank);
    second.run_on_host();
    first.submit(rank.stream);
    second.submit(rank.stream);
    second.collect(rank.other_stream);
    rank.together([] {});
    cudaStreamSynchronize(rank.other_stream);
    second.compare();
    REQUIRE_MESSAGE(!rank.gpu.is_completed(first.operation()), "lane 1 overtakes lane 0");
    rank.finish();
  });
}

TEST_CASE("long backlog") {
  run_gpu_ranks({}, [](const Rank& rank) {
    std::vector<Trial> trials(3, {{}, DType::kInt32, 4});
    // The first calls leave the ring's start somewhere in its middle.
    run_trials(rank, trials, {.held = true});
    rank.gpu.catch_up({});
    trials.resize(600, trials.front());
    run_trials(rank, trials, {.starved = {{0, Rank::kLaneStream}}, .held = true});
  });
}

TEST_CASE("stand in finds faults") {
  using Body = void (*)(const Rank&, cuda::Connection&, std::byte*);
  const auto finds = [](const char* wanted, Body body) {
    run_gpu_ranks({}, [&](const Rank& rank) {
      const DeviceBytes memory(16);
      cuda::Connection connection(cuda::nccl::load({}));
      const auto exchange = [&](const std::string& id) {
        return rank.meeting.exchange(rank.index, id);
      };
      connection.connect(rank.index, 1, exchange, {});
      const int peer = 1 - rank.index;
      const std::vector<cuda::Message> greeting = {{true, peer, memory.data(), 1},
                                                   {false, peer, memory.data() + 1, 1}};
      connection.enqueue(greeting, rank.stream, {});
      body(rank, connection, memory.data());
      std::string complaint;
      rank.together([&] { complaint = complaint_of(stand_in::finish); });
      connection.abort();
      rank.together([] { complaint_of(stand_in::finish); });
      REQUIRE_MESSAGE((rank.index != 0 || complaint.find(wanted) != std::string::npos), complaint);
    });
  };
  finds("deadlock", [](const Rank& rank, cuda::Connection& connection, std::byte* data) {
    for (const bool is_send : {true, false}) {
      const cuda::Message message{is_send, 1 - rank.index, data, 4};
      connection.enqueue({&message, 1}, rank.stream, {});
    }
  });
  finds("sends 4 bytes where", [](const Rank& rank, cuda::Connection& connection, std::byte* data) {
    const cuda::Message message{rank.index == 0, 1 - rank.index, data, 4U + rank.index};
    connection.enqueue({&message, 1}, rank.stream, {});
  });
}

}  // namespace bucketline::testing
