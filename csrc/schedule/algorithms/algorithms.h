#pragma once

#include <bit>

#include "schedule/schedule.h"

// Each algorithm is two functions: its steps, and what they ask of the network. They see two ranks
// or more, and never a barrier, which runs as an empty all-reduce.
namespace bucketline::algorithms {

struct Traffic {
  double hops = 0;      // messages on the longest path
  double messages = 0;  // the most that one rank sends or receives
  double volume = 0;    // what the busiest link carries one way, in whole vectors
  double relays = 0;    // hops that pass on block after block, and so fill a pipeline
  bool between_neighbours = false;
  double summed = 0;  // what the busiest rank adds to its own data, in whole vectors
};

inline int levels(int size) {
  return static_cast<int>(std::bit_width(static_cast<unsigned>(size - 1)));
}

Schedule chain(const Task& task);
Traffic chain_traffic(Collective collective, int size);

Schedule ring(const Task& task);
Traffic ring_traffic(Collective collective, int size);

Schedule tree(const Task& task);
Traffic tree_traffic(Collective collective, int size);

Schedule halving_doubling(const Task& task);
Traffic halving_doubling_traffic(Collective collective, int size);

Schedule direct_whole(const Task& task);
Traffic direct_whole_traffic(Collective collective, int size);

Schedule direct_shares(const Task& task);
Traffic direct_shares_traffic(Collective collective, int size);

}  // namespace bucketline::algorithms
