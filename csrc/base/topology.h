#pragma once

#include <cstddef>
#include <vector>

#include "base/labels.h"

namespace bucketline {

// What the job's machines have, at the least.
struct Processors {
  bool crowded = false;     // some machine has more ranks than cores
  size_t core_cache = 0;    // bytes of one core's second level, or 0 if unknown
  size_t shared_cache = 0;  // and of the last level
};

// Where the ranks are. Everything but `rank` is the same on all of them.
struct Topology {
  int rank = 0;
  std::vector<int> hosts;  // for each rank, the lowest rank on its host
  bool over_tcp = false;   // some pair of ranks uses TCP
  Processors processors{};
  Labels labels{};

  int size() const { return static_cast<int>(hosts.size()); }
  // The ranks with those of one host together, so that a ring enters each host once.
  std::vector<int> line() const;
  int most_ranks_on_a_host() const;
};

}  // namespace bucketline
