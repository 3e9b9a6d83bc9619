// What the peer transport asks of its counters, and that the tests would notice if it asked less.
#include <doctest/doctest.h>

#include <algorithm>

#include "mishaps.h"
#include "trial.h"

namespace bucketline::testing {
namespace {

using enum Algorithm;
using cuda::SlotKind;

constexpr int kVictim = 1;

// With one queue a missing write deadlocks, and with one stream late a missing wait lets a rank
// touch a slot out of turn.
std::vector<stand_in::Policy> revealing_policies(int ranks, std::initializer_list<int> streams) {
  std::vector<stand_in::Policy> policies = {{.hardware_queues = 1, .held = true}};
  for (int device = 0; device < ranks; ++device) {
    if (device == kVictim) continue;
    for (const int stream : streams)
      policies.push_back({.starved = {{device, stream}}, .held = true});
  }
  return policies;
}

// Runs what every rank has enqueued. Returns whether that got stuck, or `verify` threw on any rank.
template <typename Verify>
bool goes_wrong(const Rank& rank, Verify verify) {
  bool is_stuck = false;
  rank.together([&] {
    is_stuck = stand_in::misses_dropped_write(kVictim);
    stand_in::finish();
  });
  const auto complaints =
      rank.meeting.exchange(rank.index, is_stuck ? "stuck" : complaint_of(verify));
  return std::ranges::count(complaints, "") < rank.size;
}

// `run(seed)` enqueues the same work each time, and returns goes_wrong(). Leaves out each of the
// victim's waits and writes in turn, and returns how many of them nothing missed.
template <typename Run>
size_t count_needless(const Rank& rank, const std::vector<stand_in::Policy>& policies, Run run) {
  unsigned seed = 0;
  const auto is_missed = [&](std::optional<size_t> dropped) {
    return std::ranges::any_of(policies, [&](const stand_in::Policy& policy) {
      rank.together([&] {
        stand_in::set_policy(policy);
        if (dropped) stand_in::drop_value_operation(kVictim, *dropped);
      });
      return run(++seed);
    });
  };
  const size_t before = stand_in::tally(kVictim).value_operations;
  REQUIRE(!is_missed(std::nullopt));
  const size_t all = (stand_in::tally(kVictim).value_operations - before) / policies.size();
  REQUIRE(all >= 8);
  size_t needless = 0;
  for (size_t dropped = 0; dropped < all; ++dropped) needless += is_missed(dropped) ? 0 : 1;
  return needless;
}

// Each rank sends its number to the others, and has a use for its slots until it offers them.
void exchange_blocks(const Rank& rank, SlotKind kind) {
  constexpr size_t kTicks = 3;
  const auto exchange = [&](const std::string& own) {
    return rank.meeting.exchange(rank.index, own);
  };
  const size_t size = rank.size;
  cuda::peer::Transport transport(kind, size, {rank.index, std::vector<int>(size)});
  cuda::peer::Arena& arena = transport.arena();
  const std::vector<std::string> offers = exchange(arena.offer());
  arena.lend(offers);
  exchange({});
  arena.borrow(offers);
  const DeviceBytes outgoing(1);
  std::byte* slots = arena.slots(rank.index);
  std::vector<cuda::Message> tick;
  for (const int peer : arena.neighbours()) {
    tick.push_back({true, peer, outgoing.data(), 1, static_cast<size_t>(rank.index)});
    tick.push_back({false, peer, slots + peer, 1});
  }
  exchange({});

  const auto run = [&](unsigned /*seed*/) {
    Bytes seen(kTicks * size);
    cudaMemsetAsync(outgoing.data(), rank.index, 1, rank.stream);
    for (size_t number = 0; number < kTicks; ++number) {
      cudaMemsetAsync(slots, stand_in::kPoison, size, rank.stream);
      cudaMemsetAsync(slots + rank.index, rank.index, 1, rank.stream);
      transport.enqueue(tick, rank.stream);
      transport.await_arrivals(rank.stream);
      cuda::copy_async(&seen[number * size], slots, size, rank.stream);
    }
    return goes_wrong(rank, [&] {
      for (size_t i = 0; i < seen.size(); ++i) {
        if (seen[i] != std::byte(i % size)) throw std::logic_error("a block was lost");
      }
    });
  };
  REQUIRE(count_needless(rank, revealing_policies(rank.size, {0}), run) == 0);
  arena.give_back();
  arena.await_return();
}

}  // namespace

TEST_CASE("every wait and credit matters") {
  for (const SlotKind kind : {SlotKind::kDevice, SlotKind::kHost}) {
    run_gpu_ranks({}, [&](const Rank& rank) { exchange_blocks(rank, kind); });
  }
}

// A call's first two tiles for an inbox find its slots unused, so only the waits for their credits
// may go unmissed.
TEST_CASE("every wait and credit matters in a collective") {
  run_gpu_ranks(GpuJob{.ranks = 3}.by_peers(), [](const Rank& rank) {
    const auto policies = revealing_policies(rank.size, {Rank::kLaneStream, Rank::kKernelStream});
    const auto leave_out_each = [&](Trial trial, size_t inboxes) {
      const size_t needless = count_needless(rank, policies, [&](unsigned seed) {
        trial.seed = seed;
        TrialRun run(trial, rank);
        run.run_on_host();
        run.submit(rank.stream);
        run.collect(rank.stream);
        return goes_wrong(rank, [&] { run.compare(); });
      });
      REQUIRE_MESSAGE(needless <= cuda::kTicksPerRound * inboxes, trial.describe());
    };
    run_trials(rank, {{{}, DType::kInt32, 1}}, {.held = true});
    leave_out_each(
        {{.collective = Collective::kBroadcast, .algorithm = kChain}, DType::kInt32, 768}, 1);
    leave_out_each({{.algorithm = kChain}, DType::kInt32, 768}, 2);
    leave_out_each(
        {{.collective = Collective::kReduceScatter, .algorithm = kRing}, DType::kInt32, 768}, 1);
    leave_out_each({{.compression = Compression::kBf16}, DType::kFloat32, 3840}, 2);
  });
}

TEST_CASE("events order all that a wait for a counter depends on") {
  run_gpu_ranks(GpuJob{.ranks = 3}.by_peers(), [](const Rank& rank) {
    run_trials(rank, {{{}, DType::kInt32, 1}}, {.held = true});
    for (uint64_t seed = 0; seed < 4; ++seed) {
      for (const Algorithm algorithm : {kChain, kRing, kTree, kHalvingDoubling, kDirect}) {
        run_trials(rank, {{{.algorithm = algorithm}, DType::kInt32, 1536}},
                   {.seed = seed, .held = true, .waits_stall_the_device = true});
      }
    }
  });
}

TEST_CASE("the peer transport's hot path") {
  for (const SlotKind kind : {SlotKind::kDevice, SlotKind::kHost}) {
    run_gpu_ranks(GpuJob{.ranks = 3, .tiny_tiles = false}.by_peers(kind), [&](const Rank& rank) {
      const Trial lone{{}, DType::kInt32, 1000};
      run_trials(rank, {lone}, {.held = true});
      const stand_in::Tally set_up = stand_in::tally(rank.index);
      const size_t on_device = set_up.allocated_bytes - (size_t{128} << 20U);
      const size_t on_host = set_up.pinned_bytes / rank.size;
      REQUIRE(on_device + on_host <= size_t{64} << 20U);
      REQUIRE((kind == SlotKind::kHost ? on_device : on_host) < size_t{1} << 20U);

      REQUIRE_MESSAGE(spent_on(rank, lone).launches <= 1,
                      "a kernel adds straight out of the slots");
      for (const Collective collective : {Collective::kAllReduce, Collective::kBroadcast}) {
        for (const Algorithm algorithm : {kAuto, kChain, kRing, kTree, kHalvingDoubling, kDirect}) {
          const Trial trial{
              {.collective = collective, .algorithm = algorithm}, DType::kInt32, 1000};
          const stand_in::Tally spent = spent_on(rank, trial);
          REQUIRE_MESSAGE(spent.blocking_calls + spent.allocations == 0, trial.describe());
          REQUIRE_MESSAGE((reduces(collective) || spent.launches == 0), "copy engines do it all");
        }
      }
      REQUIRE(stand_in::tally(rank.index).communicators == 0);
    });
  }
}

// Rank 1's stream writes its counters after the abort has, and stops short of what rank 0 awaits.
TEST_CASE("a late write does not undo an abort") {
  HastySupervisor supervisor;
  run_gpu_ranks(GpuJob{.supervisor = &supervisor}.by_peers(), [](const Rank& rank) {
    const Trial trial{{.algorithm = kRing}, DType::kInt32, 1000};
    run_trials(rank, {trial}, {.starved = {{0, Rank::kLaneStream}}, .held = true});
    TrialRun first(trial, rank);
    TrialRun second(trial, rank);
    first.submit(rank.stream);
    if (rank.index == 0) second.submit(rank.stream);
    rank.together([&] { rank.gpu.close(true, {}); });
    REQUIRE(second.is_let_go());
    rank.gpu.close(true, {});
  });
}

}  // namespace bucketline::testing
