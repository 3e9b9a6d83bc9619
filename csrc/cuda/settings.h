#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>

#include "base/topology.h"
#include "schedule/model.h"

namespace bucketline::cuda {

enum class TransportChoice : uint8_t { kAuto, kNccl, kPeer };
// Where the peer transport's slots lie: on the receiver's GPU, or in pinned host memory.
enum class SlotKind : uint8_t { kDevice, kHost };

// Everything here but the device, the rank and what it knows of NCCL must be the same on all ranks.
struct Settings {
  int device = 0;
  Topology topology;
  int lanes = 1;
  double timeout = 0;
  TransportChoice transport = TransportChoice::kAuto;
  SlotKind first_slots = SlotKind::kDevice;  // the kind to try first
  std::string lack_of_nccl{};                // why it could not be loaded, if so
  std::string nccl_host{};  // NCCL takes ranks that differ in this to be on different hosts
  // Whether the order of the host's launches binds NCCL, so that its communicators cannot deadlock.
  bool orders_launches = false;
  // Whether there are several hosts, and their own channels connect them in place of NCCL.
  bool over_tcp = false;
  // Both kinds of slot may use this up, and the call that sets the lane up must still end in time.
  double seconds_for_patterns = std::min(10.0, timeout / 4);
  // For each lane. NCCL's own collectives need no scratch, and use both as their fusion buffer.
  size_t scratch_bytes = size_t{64} << 20U;
  size_t fusion_bytes = size_t{64} << 20U;
  // The peer transport's slots. With its counters they stay within 64 MiB.
  size_t arena_bytes = size_t{62} << 20U;
  // The pinned slots of a call that the host takes part in. The fusion buffer holds as many.
  static constexpr size_t kStagingSlots = 4;
  size_t staging_slot_bytes = size_t{4} << 20U;
  // What must be free besides for a further lane. NCCL's communicator takes about half of it.
  size_t room_for_nccl = size_t{1} << 30U;
  Link link = link_for(topology);

  size_t lane_bytes() const { return scratch_bytes + fusion_bytes; }
  bool spans_hosts() const { return topology.most_ranks_on_a_host() < topology.size(); }

  // Orders of magnitude, not measurements: NVLink or PCIe within a host, 100 Gbit/s between hosts.
  // They pick a tile's size and an algorithm's form, and neither changes a result.
  static Link link_for(const Topology& topology) {
    const bool on_one_host = topology.most_ranks_on_a_host() == topology.size();
    return {.latency = 30e-6,
            .per_message = 10e-6,
            .per_byte = on_one_host ? 1 / 50e9 : 1 / 10e9,
            .smallest_block = size_t{256} << 10U,
            .largest_block = size_t{16} << 20U,
            .local = {.latency = 30e-6, .per_message = 10e-6, .per_byte = 1 / 50e9}};
  }
};

}  // namespace bucketline::cuda
