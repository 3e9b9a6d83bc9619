#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "base/topology.h"
#include "schedule/model.h"
#include "schedule/schedule.h"

namespace bucketline::cuda {

// Tile t runs its round r at tick t + kTicksPerRound * r. What a step sends leaves two ticks after
// its operands came, so its kernel has the tick between to itself, while other tiles travel.
inline constexpr size_t kTicksPerRound = 2;

// Where a step finds or leaves a chunk: in the caller's memory, or in slots of the lane's scratch,
// which tiles use in turn.
struct Region {
  Buffer buffer = Buffer::kNone;  // kPartial stands for any scratch
  size_t first_slot = 0;
  size_t slots = 0;
  bool in_arena = false;  // among the slots that the peer transport fills

  bool is_used() const { return buffer != Buffer::kNone; }
};

// A step with its memory laid out.
struct Action {
  Step step;
  std::vector<int> sources;
  bool has_kernel = false;
  Region inbox;                  // for the first source; those of the others follow it
  Region local;                  // the operand that is not received
  Region result;                 // what the kernel writes
  Region outbox;                 // what is sent
  std::vector<Region> landings;  // each destination's inbox for it
  int local_at = -1;
  std::vector<float> scales;  // for avg
  double divisor = 1;
};

// One rank's schedule, lowered to messages and kernels.
struct Program {
  int chunks = 1;
  std::vector<Action> actions;  // in the order of their rounds
  // The most that any rank needs. The tile's size follows from it, and must be the same on all.
  size_t slots = 0;
  size_t arena_slots = 0;
};

// How a program's messages travel.
struct MessageOptions {
  // In another format than the tensors', so every message passes through a slot and a kernel,
  // except in the stages within a host.
  bool encoded = false;
  // Within a host by the peer transport, which can only deliver into the receiver's arena.
  bool by_peers = false;
};

// With a `stage`, of that alone.
Program lower(const Form& form, const Request& request, const Topology& topology,
              MessageOptions options, std::optional<Stage> stage = {});

}  // namespace bucketline::cuda
