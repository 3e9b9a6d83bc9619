#pragma once

#include <vector>

#include "base/labels.h"

namespace bucketline {

// Where the ranks are. Everything but `rank` is the same on all of them.
struct Topology {
  int rank = 0;
  std::vector<int> hosts;  // for each rank, the lowest rank on its host
  bool over_tcp = false;   // some pair of ranks uses TCP
  bool crowded = false;    // some machine has more ranks than cores
  Labels labels{};

  int size() const { return static_cast<int>(hosts.size()); }
  // The ranks with those of one host together, so that a ring enters each host once.
  std::vector<int> line() const;
  int most_ranks_on_a_host() const;
};

}  // namespace bucketline
