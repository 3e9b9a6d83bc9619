// Every algorithm that has a schedule.
#pragma once

#include <span>
#include <vector>

#include "base/topology.h"
#include "call/request.h"
#include "schedule/schedule.h"
#include "schedule/shape.h"

namespace bucketline {

// What a schedule asks of the network. It is given as a formula, since counting it takes time in
// the square of the ranks, and a test holds the formula to the count. In a schedule that is not
// pipelined the ranks take turns, so there the figures add up along the longest path.
struct Traffic {
  double hops = 0;      // messages on the longest path
  double messages = 0;  // the most that one rank sends or receives
  double volume = 0;    // what the busiest link carries one way, in whole vectors
  double summed = 0;    // what the busiest rank adds to its own data, in whole vectors
  double relays = 0;    // hops that pass on block after block, and so fill a pipeline
  bool between_neighbours = false;
};

// Between hosts, the volume is that of the link which all ranks of a host share.
struct LevelTraffic {
  Traffic within;
  Traffic between;
};

// One form of an algorithm. Its functions see two ranks or more, and never a barrier.
struct Form {
  Algorithm algorithm = Algorithm::kAuto;
  Schedule (*steps)(const Role&) = nullptr;
  Traffic (*traffic)(Collective, int size) = nullptr;
  // If set, it replaces `traffic` where the shape has levels.
  LevelTraffic (*levels)(Collective, const Shape&) = nullptr;
  bool fixed_order = false;  // its algorithm adds each element in one order, wherever that lies
  bool compresses = false;   // compressed calls take such a form, and no other
  bool has_halves = false;   // its all-reduce can be cut in two, as in halves.h
};

// In the order of preference among those that cost the same.
std::span<const Form> forms();

// `auto` encodes only what leaves a host, unless all ranks are on one.
const Form& compressing_form(Algorithm algorithm, const Shape& shape);

constexpr Collective scheduled_as(Collective collective) {
  return collective == Collective::kBarrier ? Collective::kAllReduce : collective;
}

// This rank's steps, with peers and shares numbered by rank.
Schedule make_schedule(const Form& form, Collective collective, int root, const Topology& topology);

// The steps of all ranks, whatever `topology.rank` is.
std::vector<Schedule> make_schedules(const Form& form, Collective collective, int root,
                                     Topology topology);

}  // namespace bucketline
