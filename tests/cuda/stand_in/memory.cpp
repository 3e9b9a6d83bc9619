// The CUDA runtime's functions for memory: a device's own, another's through an IPC handle, and the
// host's once it is registered. Each device stands for a process.
#include "memory.h"

#include <cuda_runtime_api.h>
#include <unistd.h>

#include <cstring>
#include <new>

#include "machine.h"

using bucketline::stand_in::kInjected;
using bucketline::stand_in::kPoison;
using bucketline::stand_in::Machine;
using bucketline::stand_in::machine;

namespace {

constexpr std::align_val_t kAlignment{256};

struct Block {
  size_t bytes = 0;
  int device = Machine::current_index();
  bool is_on_host = false;
  std::set<int> importers{};
};

using Blocks = std::map<const std::byte*, Block>;

Blocks& blocks() {
  static auto* const instance = new Blocks;
  return *instance;
}

Block* block_at(const void* start) {
  const auto found = blocks().find(static_cast<const std::byte*>(start));
  return found == blocks().end() ? nullptr : &found->second;
}

// Null for the host's ordinary memory.
const Block* block_around(const void* address, size_t bytes) {
  const auto* first = static_cast<const std::byte*>(address);
  auto found = blocks().upper_bound(first);
  if (found == blocks().begin()) return nullptr;
  const auto& [start, block] = *--found;
  if (first >= start + block.bytes) return nullptr;
  if (first + bytes > start + block.bytes) machine().fault("an access runs past its memory's end");
  return &block;
}

struct Handle {
  pid_t process;
  void* memory;
};
static_assert(sizeof(Handle) <= sizeof(cudaIpcMemHandle_t));

cudaError_t misuse(const char* message) {
  machine().fault(message);
  return cudaErrorInvalidValue;
}

void write_to_peer(int sender, void* to, const void* from, size_t bytes) {
  const Block* target = block_around(to, bytes);
  if (target == nullptr || !target->importers.contains(sender)) {
    return machine().fault("a copy went to another device's memory, which was not open");
  }
  auto& source = machine().device(sender);
  if (source.peer_writes++ >= source.hardware.loses_peer_writes_from) return;
  auto& receiver = machine().device(target->device);
  receiver.flush_remote_writes();
  receiver.delayed_writes.emplace_back(
      [to, data = std::string(static_cast<const char*>(from), bytes)] {
        if (block_around(to, data.size()) != nullptr)
          data.copy(static_cast<char*>(to), data.size());
      });
  if (!receiver.hardware.delays_remote_writes) receiver.flush_remote_writes();
}

}  // namespace

bool bucketline::stand_in::is_pinned(const void* address, size_t bytes) {
  const Block* block = block_around(address, bytes);
  return block != nullptr && block->is_on_host && block->device == Machine::current_index();
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  auto lock = machine().enter();
  if (machine().fails()) return kInjected;
  if (!machine().await_device(lock, "cudaMalloc")) return cudaErrorUnknown;
  auto& device = machine().current();
  if (!device.take_memory(bytes)) return cudaErrorMemoryAllocation;
  ++machine().live_objects;
  ++device.tally.allocations;
  device.tally.allocated_bytes += bytes;
  *memory = std::memset(operator new(bytes, kAlignment), kPoison, bytes);
  blocks()[static_cast<std::byte*>(*memory)] = {.bytes = bytes};
  return cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  auto lock = machine().enter();
  if (!machine().await_device(lock, "cudaFree")) return cudaErrorUnknown;
  if (!block_at(memory)->importers.empty()) return misuse("memory was freed while it was imported");
  blocks().erase(static_cast<std::byte*>(memory));
  --machine().live_objects;
  operator delete(memory, kAlignment);
  return cudaSuccess;
}

// Like torch's tensors here, it lies in the host's ordinary memory.
cudaError_t cudaMallocAsync(void** memory, size_t bytes, cudaStream_t /*stream*/) {
  const auto lock = machine().enter();
  if (machine().fails()) return kInjected;
  ++machine().live_objects;
  *memory = std::memset(operator new(bytes, kAlignment), kPoison, bytes);
  return cudaSuccess;
}

cudaError_t cudaFreeAsync(void* memory, cudaStream_t stream) {
  const auto lock = machine().enter();
  machine().enqueue_action(stream, "a free", [memory] {
    --machine().live_objects;
    operator delete(memory, kAlignment);
  });
  return cudaSuccess;
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* memory) {
  const auto lock = machine().enter();
  if (machine().fails()) return kInjected;
  const Block* block = block_at(memory);
  if (block == nullptr || block->is_on_host) return misuse("only cudaMalloc's memory has a handle");
  const Handle own{getpid(), memory};
  std::memcpy(handle, &own, sizeof own);
  return cudaSuccess;
}

// Devices in different real processes have no way to each other's memory.
cudaError_t cudaIpcOpenMemHandle(void** memory, cudaIpcMemHandle_t handle, unsigned flags) {
  auto lock = machine().enter();
  if (machine().fails()) return kInjected;
  if (flags != cudaIpcMemLazyEnablePeerAccess)
    return misuse("a handle was opened without its flag");
  if (!machine().await_device(lock, "cudaIpcOpenMemHandle")) return cudaErrorUnknown;
  Handle theirs{};
  std::memcpy(&theirs, &handle, sizeof theirs);
  if (theirs.process != getpid()) return cudaErrorPeerAccessUnsupported;
  const int own = Machine::current_index();
  Block* block = block_at(theirs.memory);
  if (block == nullptr) return misuse("a handle was opened after its memory was freed");
  if (block->device == own) return misuse("a process opened its own handle");
  if (machine().gpu_of(own) != machine().gpu_of(block->device) &&
      !machine().current().hardware.has_peer_access) {
    return cudaErrorPeerAccessUnsupported;
  }
  block->importers.insert(own);
  ++machine().live_objects;
  *memory = theirs.memory;
  return cudaSuccess;
}

cudaError_t cudaIpcCloseMemHandle(void* memory) {
  auto lock = machine().enter();
  if (!machine().await_device(lock, "cudaIpcCloseMemHandle")) return cudaErrorUnknown;
  Block* block = block_at(memory);
  if (block == nullptr || block->importers.erase(Machine::current_index()) == 0) {
    return misuse("a handle was closed that was not open");
  }
  --machine().live_objects;
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* memory, size_t bytes, unsigned flags) {
  auto lock = machine().enter();
  if (machine().fails()) return kInjected;
  if (!machine().await_device(lock, "cudaHostRegister")) return cudaErrorUnknown;
  if (!machine().current().hardware.can_pin) return cudaErrorMemoryAllocation;
  if (flags != cudaHostRegisterMapped) return misuse("only mapped host memory is modelled");
  if (block_around(memory, bytes) != nullptr) return misuse("memory was registered twice");
  blocks()[static_cast<std::byte*>(memory)] = {.bytes = bytes, .is_on_host = true};
  ++machine().live_objects;
  machine().current().tally.pinned_bytes += bytes;
  return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned flags) {
  const auto lock = machine().enter();
  if (machine().fails()) return kInjected;
  if (flags != 0 || !bucketline::stand_in::is_pinned(on_host, 1)) return cudaErrorInvalidValue;
  *on_device = on_host;
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* memory) {
  auto lock = machine().enter();
  if (!machine().await_device(lock, "cudaHostUnregister")) return cudaErrorUnknown;
  if (blocks().erase(static_cast<std::byte*>(memory)) == 0) return misuse("it was not registered");
  --machine().live_objects;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  const auto lock = machine().enter();
  machine().enqueue_action(stream, "a fill", [=] { std::memset(to, value, bytes); });
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  const auto lock = machine().enter();
  if (bytes == 0) return cudaSuccess;
  const int own = Machine::current_index();
  const Block* target = block_around(to, bytes);
  if (target != nullptr && target->device != own) {
    if (machine().current().hardware.copies_only_from_malloc && block_around(from, 1) == nullptr) {
      return cudaErrorInvalidValue;
    }
    machine().enqueue_action(stream, "a copy to a peer",
                             [=] { write_to_peer(own, to, from, bytes); });
  } else if (bytes <= machine().current().hardware.reads_host_early_up_to &&
             bucketline::stand_in::is_pinned(from, bytes)) {
    const std::string early(static_cast<const char*>(from), bytes);
    machine().enqueue_action(stream, "a copy", [=] { std::memcpy(to, early.data(), bytes); });
  } else {
    machine().enqueue_action(stream, "a copy", [=] { std::memcpy(to, from, bytes); });
  }
  return cudaSuccess;
}
