#pragma once

#include <utility>
#include <vector>

namespace bucketline {

// The numbers by which failures call a group's ranks: those of the whole job, or else its own.
class Labels {
 public:
  Labels() = default;
  explicit Labels(std::vector<int> by_rank) : by_rank_(std::move(by_rank)) {}

  bool are_the_groups_own() const { return by_rank_.empty(); }
  int of(int rank) const { return by_rank_.empty() ? rank : by_rank_[rank]; }
  std::vector<int> of(std::vector<int> ranks) const {
    for (int& rank : ranks) rank = of(rank);
    return ranks;
  }

 private:
  std::vector<int> by_rank_;
};

}  // namespace bucketline
