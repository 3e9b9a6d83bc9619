#pragma once

#include <cstddef>

#include "base/topology.h"
#include "schedule/model.h"

namespace bucketline {

// The model's figures for this job. Its largest block is the size of a channel's slot, chosen so
// that all lanes' slots and scratch stay within the memory budget.
Link host_link(const Topology& topology, int lanes, bool shares_memory = true);

// Where ranks take turns on the cores, each fills all its slots before the next one reads them. An
// exchange between all pairs then needs smaller blocks, or its data leaves the cache on the way.
size_t block_that_stays_cached(const Choice& choice, Collective collective,
                               const Topology& topology);

// The blocks in which a send of this many bytes travels.
size_t transfer_block(size_t bytes, size_t slot_bytes, bool in_shared_memory);

// How long a thread that has nothing to do keeps looking before it sleeps, in seconds.
struct Spin {
  double busy = 0;      // without giving up the core
  double yielding = 0;  // in all
};

Spin spin_while_awaited(const Topology& topology);
Spin spin_in_background(const Topology& topology);

}  // namespace bucketline
