#pragma once

#include <sys/uio.h>

#include <array>
#include <span>

#include "transport/channel.h"
#include "transport/descriptor.h"
#include "transport/shm/mapping.h"

namespace bucketline {

// Large messages go to the kernel straight from the caller's memory. Only what the kernel does not
// take is copied into a slot. Small ones collect in slots, and flush() sends them together.
class TcpChannel final : public Channel {
 public:
  TcpChannel(int peer, Descriptor socket, size_t slot_bytes);

  const std::byte* peek(uint64_t tag, size_t bytes, std::byte* destination) override;
  void release() override { arrived_ = 0; }
  bool has_room() override;
  std::byte* slot(size_t bytes, bool is_reply) override;
  void send(uint64_t tag, const std::byte* data, size_t bytes, bool is_reply) override;
  bool flush() override;
  void arm(std::vector<pollfd>& descriptors) override;
  void disarm() override {}

 private:
  struct Header {
    uint64_t tag;
    uint64_t bytes;
  };

  std::byte* outgoing_slot(size_t number) const;
  size_t transmit(std::span<iovec> parts, size_t skip);
  [[noreturn]] void report_loss(bool closed) const;

  Descriptor socket_;
  size_t slot_bytes_;
  Mapping slots_;  // kSlots outgoing ones, then one incoming

  std::array<Header, kSlots> queue_{};
  size_t oldest_ = 0;
  size_t queued_ = 0;
  size_t oldest_sent_ = 0;  // bytes of the oldest message, header included

  Header incoming_{};
  size_t arrived_ = 0;  // bytes of the next message, header included
  int missing_ = 0;     // the rest of it
  int low_water_ = 1;   // the socket counts as readable from so many bytes
};

}  // namespace bucketline
