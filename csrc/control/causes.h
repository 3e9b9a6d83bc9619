#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <vector>

#include "control/messages.h"

namespace bucketline {

// A group without a dead rank sees only that survivors leave. Each says beforehand which failure it
// has raised, so that the dead rank can be named in its place. Ranks are labels here.
class Causes {
 public:
  void hear(int rank, const Cause& cause, double time) { heard_[rank] = {cause, time}; }
  // This process has raised it too and is still here, so the program carries on after it.
  void note_raised(const Failure& failure) { survived_.insert(failure.ranks); }

  // The failure that made all of the verdict's ranks leave, or else the verdict. A rank that has
  // made a call since has carried on, and so has one that stayed for long.
  Failure trace_back(const Failure& verdict, double time,
                     const std::function<uint64_t(int rank)>& calls_finished_with) const {
    const auto has_left_over_it = [&](int rank) {
      const auto found = heard_.find(rank);
      if (found == heard_.end()) return false;
      const auto& [cause, heard_at] = found->second;
      return !survived_.contains(cause.failure.ranks) && time - heard_at < kLongestExit &&
             calls_finished_with(rank) <= cause.calls;
    };
    const bool is_sequel = verdict.kind == FailureKind::kPeer && !verdict.ranks.empty() &&
                           std::ranges::all_of(verdict.ranks, has_left_over_it);
    return is_sequel ? heard_.at(verdict.ranks.front()).cause.failure : verdict;
  }

 private:
  static constexpr double kLongestExit = 60;

  struct Heard {
    Cause cause;
    double time;
  };

  std::map<int, Heard> heard_;
  std::set<std::vector<int>> survived_;
};

}  // namespace bucketline
