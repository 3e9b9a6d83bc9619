#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/topology.h"
#include "cuda/peer/handover.h"
#include "cuda/runtime.h"
#include "cuda/settings.h"
#include "transport/shm/mapping.h"

namespace bucketline::cuda::peer {

// What one rank waits on, and one neighbour or the host advances.
struct Counters {
  // The test at set-up takes them through their wrap-around, so that it is tried on every machine.
  static constexpr uint32_t kStart = UINT32_MAX - 7;

  alignas(64) uint32_t credits = kStart;
  alignas(64) uint32_t arrivals = kStart;
};

// One lane's slots and counters on this rank, and its view of those of its neighbours: the other
// ranks of its host. Counters lie in pinned host memory, and slots there or on their owner's GPU.
class Arena {
 public:
  // Set-up has three steps, and all ranks must have ended each before any begins the next.
  Arena(SlotKind kind, size_t slot_bytes, Topology topology);
  std::string offer() const;
  void lend(const std::vector<std::string>& offers);
  void borrow(const std::vector<std::string>& offers);

  int rank() const { return topology_.rank; }
  SlotKind kind() const { return kind_; }
  size_t slot_bytes() const { return slot_bytes_; }
  const std::vector<int>& neighbours() const { return neighbours_; }
  // These two give the device's addresses.
  std::byte* slots(int owner) const;
  Counters* counters(int owner, int writer) const;
  Counters& own_counters_on_host(int writer) const;

  // CUDA lets an owner free its slots only once the others have closed them. So every rank first
  // gives its neighbours' back, once its streams are done, and then waits for its own.
  void give_back();
  void await_return() const { handover_.await_return(); }

 private:
  struct Close {
    void operator()(std::byte* memory) const { cudaIpcCloseMemHandle(memory); }
  };

  // One rank's memory, as this process sees it.
  struct View {
    View(const Descriptor& file, size_t bytes)
        : mapping(file, bytes), pinned(mapping.data(), bytes) {}

    Mapping mapping;
    PinnedMemory pinned;
    std::unique_ptr<std::byte, Close> imported;
  };

  SlotKind kind_;
  size_t slot_bytes_;
  Topology topology_;
  std::vector<int> neighbours_;
  size_t counter_bytes_;
  size_t file_bytes_;
  Descriptor file_;  // the counters, and then any host slots
  View own_;
  DeviceMemory device_slots_;
  Handover handover_;
  std::map<int, View> borrowed_;
};

}  // namespace bucketline::cuda::peer
