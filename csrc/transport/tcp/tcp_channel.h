#pragma once

#include <sys/uio.h>

#include <array>
#include <memory>
#include <span>

#include "transport/channel.h"
#include "transport/descriptor.h"
#include "transport/lossless.h"
#include "transport/shm/mapping.h"
#include "transport/tcp/packing_policy.h"

namespace bucketline {

// Large messages go to the kernel straight from the caller's memory. Only what the kernel does not
// take is copied into a slot. Small ones collect in slots, and flush() sends them together.
// A message that the policy picks is packed into a slot, and travels so if it has shrunk.
class TcpChannel final : public Channel {
 public:
  // Beside the outgoing ones: one to pack into, one to receive into, and one to unpack from.
  static constexpr size_t kOtherSlots = 3;

  // What it sends is added to `wire_bytes`, if given.
  TcpChannel(int peer, Descriptor socket, size_t slot_bytes, Lossless lossless = Lossless::kAuto,
             std::shared_ptr<WireBytes> wire_bytes = {});

  const std::byte* peek(uint64_t tag, size_t bytes, std::byte* destination) override;
  void release() override;
  bool has_room() override;
  std::byte* slot(size_t bytes, bool is_reply) override;
  void send(Outgoing& message, bool is_reply) override;
  bool flush() override;
  void arm(std::vector<pollfd>& descriptors) override;
  void disarm() override {}
  bool packs_floats() const override { return said_packs_floats_ || heard_packs_floats_; }

 private:
  struct Header {
    uint64_t tag;
    uint32_t bytes : 31;
    uint32_t packs_floats : 1;  // its sender's policy
    uint32_t packed_bytes;      // or 0 if it travels as it is

    size_t length() const { return packed_bytes != 0 ? packed_bytes : bytes; }
  };

  bool receive(std::byte* place, size_t length);
  void check_header(uint64_t tag, size_t bytes) const;
  std::byte*& outgoing_slot(size_t number) { return outgoing_[(oldest_ + number) % kSlots]; }
  std::span<const std::byte> pack(Outgoing& message);
  size_t transmit(std::span<iovec> parts, size_t skip);
  [[noreturn]] void report_loss(bool closed) const;

  Descriptor socket_;
  PackingPolicy policy_;
  std::shared_ptr<WireBytes> wire_bytes_;
  Mapping slots_;
  std::byte* spare_;  // takes the place of an outgoing slot whose message is packed
  std::byte* incoming_slot_;
  std::byte* packed_slot_;
  std::array<std::byte*, kSlots> outgoing_{};

  std::array<Header, kSlots> queue_{};
  size_t oldest_ = 0;
  size_t queued_ = 0;
  size_t oldest_sent_ = 0;  // bytes of the oldest message, header included
  bool said_packs_floats_ = false;

  Header incoming_{};
  bool is_complete_ = false;
  bool heard_packs_floats_ = false;
  size_t arrived_ = 0;  // bytes of the next message, header included
  int missing_ = 0;     // the rest of it
  int low_water_ = 1;   // the socket counts as readable from so many bytes
};

}  // namespace bucketline
