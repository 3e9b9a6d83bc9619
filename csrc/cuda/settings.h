#pragma once

#include <cstddef>

#include "base/topology.h"
#include "schedule/model.h"

namespace bucketline::cuda {

// Everything here but the device and the rank must be the same on all ranks.
struct Settings {
  int device = 0;
  Topology topology;
  int lanes = 1;
  double timeout = 0;
  size_t scratch_bytes = size_t{64} << 20U;  // for each lane
  Link link = link_for(topology);

  // Orders of magnitude, not measurements: NVLink or PCIe within a host, 100 Gbit/s between hosts.
  // They pick a tile's size and the form of `direct`, and neither changes a result.
  static Link link_for(const Topology& topology) {
    const bool on_one_host = topology.most_ranks_on_a_host() == topology.size();
    return {.latency = 30e-6,
            .per_message = 10e-6,
            .per_byte = on_one_host ? 1 / 50e9 : 1 / 10e9,
            .smallest_block = size_t{256} << 10U,
            .largest_block = size_t{16} << 20U};
  }
};

}  // namespace bucketline::cuda
