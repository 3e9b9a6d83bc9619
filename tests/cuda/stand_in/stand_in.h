// What tests can ask of the stand-in for the CUDA runtime and NCCL. It runs every rank's device in
// one process: a stream is a queue, and a seeded scheduler picks which queue moves next.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

namespace bucketline::stand_in {

// Device memory holds this byte until it is written.
inline constexpr unsigned char kPoison = 0xa5;
// The device memory that an NCCL communicator takes.
inline constexpr size_t kCommunicatorBytes = size_t{512} << 20U;

struct Policy {
  struct StreamName {
    int device;
    int ordinal;  // in the order of creation
  };

  uint64_t seed = 0;
  // A device's streams are dealt to this many hardware queues, and each of those runs one launch at
  // a time, in the order in which the host made them.
  size_t hardware_queues = SIZE_MAX;
  // This stream moves only when nothing else can.
  std::optional<StreamName> starved = std::nullopt;
  // Nothing runs until the host blocks or finish() is called. Otherwise it also does when the host
  // asks about an event.
  bool held = false;
  // An event or a counter blocks the host while its stream has this much work, as a full queue
  // does.
  size_t queue_depth = SIZE_MAX;
  // Kernels skip all their thread blocks but this many at the end.
  size_t last_blocks = SIZE_MAX;
  // One rank's abort also ends its peers' kernels, without their data, as it can between GPUs.
  bool abort_frees_peers = false;
  // Destroying a communicator waits until all ranks end theirs, as it does within a host.
  bool destroy_waits_for_peers = false;
  // A device that has begun to wait for a counter runs nothing else, as if its scheduler had put
  // all that no event orders behind that wait.
  bool waits_stall_the_device = false;
};

// What a device can do for the peer transport, and how it falls short.
struct Hardware {
  std::optional<int> same_gpu_as = std::nullopt;
  bool has_stream_values = true;
  bool has_peer_access = true;
  bool can_pin = true;
  // Its copies into another GPU vanish without an error, from the one with this number on.
  size_t loses_peer_writes_from = SIZE_MAX;
  // So does all that its streams write to counters.
  bool loses_counter_writes = false;
  // Another GPU's copies into it are not seen until a wait flushes them, or the next one arrives.
  bool delays_remote_writes = false;
  bool can_flush = false;
  // A copy of up to this many bytes reads pinned memory when it is enqueued, as if it were
  // pageable.
  size_t reads_host_early_up_to = 0;
  // It refuses a copy to another GPU from memory that is not from cudaMalloc.
  bool copies_only_from_malloc = false;
  // It is a MIG slice, with the bus of `same_gpu_as` and a UUID of its own.
  bool is_slice = false;
};

// What one device was asked for since reset().
struct Tally {
  size_t calls = 0;           // of the functions that can be made to fail
  size_t blocking_calls = 0;  // those that may wait for the device
  size_t allocations = 0;
  size_t allocated_bytes = 0;
  size_t launches = 0;
  size_t event_waits = 0;
  size_t value_operations = 0;  // waits for a counter, and writes to one
  size_t pinned_bytes = 0;
  size_t native_collectives = 0;
  size_t nccl_launches = 0;
  size_t overlapped_launches = 0;  // kernels that ran while messages were on their way
  int streams = 0;
  int urgent_streams = 0;
  int communicators = 0;
};

// Forgets tallies, faults and injections. Nothing may be pending.
void reset(const Policy& policy = {});
void set_policy(const Policy& policy);
Tally tally(int device);
// Streams, events, allocations, mappings and communicators that have not been given back, on all
// devices.
size_t live_objects();

// Runs all that can run. Throws if a rule of CUDA or NCCL was broken, or if work is left, which is
// a deadlock.
void finish();
// The same after waiting, as it must where a host's thread advances a counter.
void await_and_finish();

// These count from the device's tally, where 0 is its next.
void fail_call(int device, size_t calls_from_now);
void drop_event_wait(int device, size_t waits_from_now);
void drop_value_operation(int device, size_t operations_from_now);
// Runs all that can run. If work is then left, it makes up for a dropped write and returns true.
bool misses_dropped_write(int device);
void set_hardware(int device, const Hardware& hardware);
// The device's communicators stop moving data, and report an error if `reports`.
void break_network(int device, bool reports);
// NCCL's next launch first loads a kernel, and so holds the context's lock until the device drains.
void load_kernel_in_next_launch(int device);
// Torch computes on CPU tensors at once, so the host has to wait wherever one of its streams does.
void let_host_follow_streams(bool follows);
void set_capturing(int device, bool capturing);
// From now on the device has only this much more to allocate, for NCCL's communicators too.
void limit_memory(int device, size_t free_bytes);
// As NCCL and CUDA number them. With 0 there is no NCCL.
void set_versions(int nccl, int driver);

}  // namespace bucketline::stand_in
