#include "schedule/model.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace bucketline {
namespace {

// Of two that cost the same, the earlier is chosen.
constexpr std::array<Recipe, 6> kRecipes = {{
    {Algorithm::kDirect, algorithms::direct_whole, algorithms::direct_whole_traffic},
    {Algorithm::kDirect, algorithms::direct_shares, algorithms::direct_shares_traffic},
    {Algorithm::kRing, algorithms::ring, algorithms::ring_traffic},
    {Algorithm::kChain, algorithms::chain, algorithms::chain_traffic},
    {Algorithm::kHalvingDoubling, algorithms::halving_doubling,
     algorithms::halving_doubling_traffic},
    {Algorithm::kTree, algorithms::tree, algorithms::tree_traffic},
}};

Collective scheduled_as(Collective collective) {
  return collective == Collective::kBarrier ? Collective::kAllReduce : collective;
}

double predict(const algorithms::Traffic& traffic, double bytes, double block, const Link& link) {
  const double per_byte = link.per_byte * (traffic.between_neighbours ? 1 : link.crossing);
  const double carried = traffic.volume * bytes;
  const double messages = std::max(traffic.messages, carried / block);
  const double filling = traffic.relays * std::min(block, bytes);
  return traffic.hops * link.latency + messages * link.per_message +
         (carried + filling) * per_byte + traffic.summed * bytes * link.per_byte_summed;
}

}  // namespace

std::span<const Recipe> recipes() {
  return kRecipes;
}

const Recipe& compressing_recipe() {
  return kRecipes[1];
}

Schedule make_schedule(const Recipe& recipe, Collective collective, int root,
                       const Topology& topology) {
  if (topology.size() == 1) {
    if (!is_sharded(collective)) return {};
    return {1, {{0, 0, {local(Buffer::kInput)}, Buffer::kOutput, {}}}};
  }
  const std::vector<int> line = topology.line();
  const auto place_of = [&](int rank) {
    return static_cast<int>(std::ranges::find(line, rank) - line.begin());
  };
  Schedule schedule = recipe.steps({scheduled_as(collective), place_of(topology.rank),
                                    topology.size(), is_rooted(collective) ? place_of(root) : 0});
  for (Step& step : schedule.steps) {
    if (schedule.chunks > 1) step.chunk = line[step.chunk];
    for (int& destination : step.destinations) destination = line[destination];
    for (Operand& operand : step.operands) {
      if (!operand.is_local()) operand.peer = line[operand.peer];
    }
  }
  return schedule;
}

Choice choose(Collective collective, Algorithm algorithm, size_t bytes, int world_size,
              const Link& link) {
  Choice best;
  for (const Recipe& recipe : kRecipes) {
    if (algorithm != Algorithm::kAuto && algorithm != recipe.algorithm) continue;
    auto traffic = recipe.traffic(scheduled_as(collective), std::max(world_size, 2));
    if (!reduces(collective)) traffic.summed = 0;
    for (size_t block = link.largest_block; block >= link.smallest_block; block /= 2) {
      const double seconds =
          predict(traffic, static_cast<double>(bytes), static_cast<double>(block), link);
      if (best.recipe == nullptr || seconds < best.seconds) best = {&recipe, block, seconds};
    }
  }
  if (best.recipe == nullptr) {
    throw ValueError(text("algorithm '", name(algorithm), "' needs CUDA tensors"));
  }
  return best;
}

}  // namespace bucketline
