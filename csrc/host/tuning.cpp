#include "host/tuning.h"

#include <algorithm>
#include <bit>

#include "host/payload.h"
#include "transport/channel.h"

namespace bucketline {
namespace {

constexpr size_t kKiB = 1024;
constexpr size_t kSmallestBlock = 4 * kKiB;
// For up to 8 ranks. Larger jobs seldom use all their channels, and untouched slots cost nothing.
constexpr size_t kMemoryBudget = 28 * kKiB * kKiB;
constexpr int kBudgetedRanks = 8;
constexpr size_t kCacheBudget = 8 * kKiB * kKiB;
// Below this, the messages cost more than the cache saves.
constexpr size_t kSmallestCachedBlock = 16 * kKiB;

size_t fit_slot(size_t wanted, const Topology& topology, int lanes) {
  const auto ranks = static_cast<size_t>(std::min(topology.size(), kBudgetedRanks));
  const size_t slots = lanes * ((ranks - 1) * 2 * Channel::kSlots + ranks * kChunkBlocks);
  while (wanted > kSmallestBlock && wanted * slots > kMemoryBudget) wanted /= 2;
  return wanted;
}

}  // namespace

Link host_link(const Topology& topology, int lanes, bool shares_memory) {
  if (topology.over_tcp) {
    // Off the line, every rank of a host sends through its one network card, and flows collide.
    const bool several_hosts = topology.most_ranks_on_a_host() < topology.size();
    const double sharing = several_hosts ? topology.most_ranks_on_a_host() : 1;
    Link link{.latency = 20e-6,
              .per_message = 8e-6,
              .per_byte = several_hosts ? 1e-9 : 0.4e-9,
              .crossing = topology.size() > 2 ? 1.05 * sharing : 1,
              .smallest_block = kSmallestBlock,
              .largest_block = fit_slot(256 * kKiB, topology, lanes),
              .per_byte_summed = 0.1e-9};
    if (several_hosts) {
      const Topology one_host{0, std::vector<int>(2), !shares_memory, topology.crowded};
      const Link local = host_link(one_host, lanes);
      link.local = {local.latency, local.per_message, local.per_byte};
    }
    return link;
  }
  return {.latency = topology.crowded ? 4e-6 : 0.3e-6,
          .per_message = 0.1e-6,
          .per_byte = 0.1e-9,
          .crossing = 1,
          .smallest_block = kSmallestBlock,
          .largest_block = fit_slot(64 * kKiB, topology, lanes),
          .per_byte_summed = 0.2e-9};
}

size_t block_that_stays_cached(const Choice& choice, Collective collective,
                               const Topology& topology) {
  size_t block = choice.block_bytes;
  const bool is_direct =
      choice.form->algorithm == Algorithm::kDirect || choice.form->levels != nullptr;
  const bool joins_all_pairs = is_direct && !is_rooted(collective);
  if (!joins_all_pairs || !topology.crowded || topology.over_tcp) return block;
  const auto ranks = static_cast<size_t>(topology.size());
  const size_t slots = ranks * (ranks - 1) * Channel::kSlots;
  while (block > kSmallestCachedBlock && block * slots > kCacheBudget) block /= 2;
  return block;
}

size_t transfer_block(size_t bytes, size_t slot_bytes, bool in_shared_memory) {
  if (!in_shared_memory) return slot_bytes;
  // With several blocks, the receiver copies one out while the sender copies the next one in.
  return std::min(slot_bytes, std::max(kSmallestCachedBlock, std::bit_ceil(bytes / 4)));
}

Spin spin_while_awaited(const Topology& topology) {
  // On a crowded machine the awaited rank may need this very core. Yielding hands it over for less
  // than a sleep and a wake-up cost.
  return topology.crowded ? Spin{0, 50e-6} : Spin{20e-6, 1e-3};
}

Spin spin_in_background(const Topology& topology) {
  return topology.crowded ? Spin{} : Spin{10e-6, 10e-6};
}

}  // namespace bucketline
