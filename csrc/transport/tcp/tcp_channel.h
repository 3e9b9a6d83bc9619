#pragma once

#include <sys/uio.h>

#include <array>
#include <memory>
#include <span>

#include "transport/channel.h"
#include "transport/descriptor.h"
#include "transport/lossless.h"
#include "transport/shm/mapping.h"
#include "transport/tcp/connections.h"
#include "transport/tcp/packing_policy.h"
#include "transport/tcp/striping_policy.h"

namespace bucketline {

// Large messages go to the kernel straight from the caller's memory. Only what the kernel does not
// take is copied into a slot. Small ones collect in slots, and flush() sends them together.
// A message that the policy picks is packed into a slot, and travels so if it has shrunk.
// Every header takes the first connection. A striped message's data is cut into one piece for each.
class TcpChannel final : public Channel {
 public:
  // Beside the outgoing ones: one to pack into, one to receive into, and one to unpack from.
  static constexpr size_t kOtherSlots = 3;

  // `wire_bytes` is null within a host. Otherwise what it sends is added there.
  TcpChannel(TcpConnections connections, size_t slot_bytes, Lossless lossless,
             std::shared_ptr<WireBytes> wire_bytes, bool always_stripes);
  TcpChannel(int peer, Descriptor socket, size_t slot_bytes)
      : TcpChannel({peer, std::move(socket)}, slot_bytes, Lossless::kAuto, nullptr, false) {}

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
    uint32_t bytes : 29;
    uint32_t is_striped : 1;
    uint32_t wants_stripes : 1;  // so the receiver has to do its part in connecting them
    uint32_t packs_floats : 1;   // its sender's policy
    uint32_t packed_bytes;       // or 0 if it travels as it is

    size_t length() const { return packed_bytes != 0 ? packed_bytes : bytes; }
    size_t pieces() const { return is_striped != 0 ? kStripes : 1; }
    // Where a piece of the data starts, and so where the one before it ends.
    size_t start_of(size_t piece) const { return length() * piece / pieces(); }
  };
  // How far one connection has come. The first one's counts include the header.
  struct Stripe {
    size_t sent = 0;     // of the oldest outgoing message
    size_t arrived = 0;  // of the next incoming one
    int missing = 0;     // the rest of that
    int low_water = 1;   // the socket counts as readable from so many bytes
    bool lacks_room = false;
  };

  bool connect(size_t count);
  void prepare_stripes();
  bool receive(size_t stripe, std::byte* place, size_t length);
  bool receive_data(std::byte* place);
  void check_header(uint64_t tag, size_t bytes) const;
  std::byte*& outgoing_slot(size_t number) { return outgoing_[(oldest_ + number) % kSlots]; }
  TcpProgress progress() const;
  std::span<const std::byte> pack(Outgoing& message);
  bool should_stripe(size_t bytes);
  size_t transmit(size_t stripe, std::span<iovec> parts);
  bool transmit_pieces(Header& header, const std::byte* data);
  bool flush_unstriped();
  void drop_oldest();
  [[noreturn]] void report_loss(bool closed) const;

  TcpConnections connections_;
  std::array<Stripe, kStripes> stripes_{};
  size_t awaited_connections_ = 0;
  PackingPolicy policy_;
  StripingPolicy striping_;
  bool lacks_descriptors_ = false;  // for the stripes, which it then does without
  uint64_t written_ = 0;
  std::shared_ptr<WireBytes> wire_bytes_;
  Mapping slots_;
  std::byte* spare_;  // takes the place of an outgoing slot whose message is packed
  std::byte* incoming_slot_;
  std::byte* packed_slot_;
  std::array<std::byte*, kSlots> outgoing_{};

  std::array<Header, kSlots> queue_{};
  size_t oldest_ = 0;
  size_t queued_ = 0;
  bool said_packs_floats_ = false;

  Header incoming_{};
  bool is_complete_ = false;
  bool heard_packs_floats_ = false;
};

}  // namespace bucketline
