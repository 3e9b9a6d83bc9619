#pragma once

#include <optional>
#include <span>
#include <string>

#include "base/topology.h"
#include "schedule/schedule.h"

namespace bucketline {

// Runs every rank's schedule on symbols instead of numbers, and returns the first fault:
//  - a send that does not meet its receive in the same round, which would deadlock on channels
//    without buffering, such as NCCL's;
//  - a result that lacks an input, holds one twice, or overwrites what must stay;
//  - two ranks that add in different orders, and so would drift apart;
//  - a deadlock when the steps run at once under Ordering, on the host's bounded channels.
std::optional<std::string> find_fault(Collective collective, int root,
                                      std::span<const Schedule> schedules);

// The same for an all-reduce that runs in two halves, which must also add as the whole does.
std::optional<std::string> find_fault_in_halves(std::span<const Schedule> all_reduce);

// Whether an all-reduce on these ranks adds every element in one order, wherever in the vector it
// lies and whichever form of the algorithm runs.
bool adds_in_one_order(Algorithm algorithm, const Topology& topology);

}  // namespace bucketline
