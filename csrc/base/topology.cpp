#include "base/topology.h"

#include <algorithm>
#include <numeric>

namespace bucketline {

std::vector<int> Topology::line() const {
  std::vector<int> ranks(hosts.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  std::ranges::stable_sort(ranks, {}, [this](int member) { return hosts[member]; });
  return ranks;
}

int Topology::most_ranks_on_a_host() const {
  std::vector<int> members(hosts.size());
  for (const int host : hosts) ++members[host];
  return std::ranges::max(members);
}

}  // namespace bucketline
