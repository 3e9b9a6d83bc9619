#include "transport/tcp/tcp_channel.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "base/error.h"
#include "kernels/kernels.h"

namespace bucketline {
namespace {

// Below this, a copy costs less than the system call that it may save.
constexpr size_t kDirectBytes = 8192;

msghdr message_after(std::span<iovec> parts, size_t skip) {
  for (iovec& part : parts) {
    const size_t dropped = std::min(skip, part.iov_len);
    part = {static_cast<std::byte*>(part.iov_base) + dropped, part.iov_len - dropped};
    skip -= dropped;
  }
  msghdr message{};
  message.msg_iov = parts.data();
  message.msg_iovlen = parts.size();
  return message;
}

bool is_transient(int code) {
  return code == EAGAIN || code == EINTR;
}

}  // namespace

TcpChannel::TcpChannel(int peer, Descriptor socket, size_t slot_bytes, Lossless lossless,
                       std::shared_ptr<WireBytes> wire_bytes)
    : Channel(peer, false),
      socket_(std::move(socket)),
      policy_(lossless),
      wire_bytes_(std::move(wire_bytes)),
      slots_((kSlots + kOtherSlots) * slot_bytes),
      spare_(slots_.data() + kSlots * slot_bytes),
      incoming_slot_(spare_ + slot_bytes),
      packed_slot_(incoming_slot_ + slot_bytes) {
  for (size_t i = 0; i < kSlots; ++i) outgoing_[i] = slots_.data() + i * slot_bytes;
}

void TcpChannel::report_loss(bool closed) const {
  if (closed) throw ChannelFault(peer(), "closed its connection");
  throw ChannelFault(peer(), text("lost its connection: ", std::generic_category().message(errno)));
}

// Reads on towards the end of the header and `length` bytes more. True once they are there.
bool TcpChannel::receive(std::byte* place, size_t length) {
  const size_t total = sizeof incoming_ + length;
  if (arrived_ < total) {
    std::array<iovec, 2> parts = {{{&incoming_, sizeof incoming_}, {place, length}}};
    msghdr message = message_after(parts, arrived_);
    const ssize_t count = recvmsg(socket_.get(), &message, MSG_DONTWAIT);
    if (count == 0 || (count < 0 && !is_transient(errno))) report_loss(count == 0);
    if (count > 0) {
      arrived_ += static_cast<size_t>(count);
      moved_ = true;
    }
  }
  lacks_data_ = arrived_ < total;
  missing_ = lacks_data_ ? static_cast<int>(total - arrived_) : 0;
  return !lacks_data_;
}

void TcpChannel::check_header(uint64_t tag, size_t bytes) const {
  if (incoming_.tag != tag || incoming_.bytes != bytes) refuse_message();
  const bool may_be_packed = bytes >= PackingPolicy::kSmallestPacked;
  if (incoming_.packed_bytes > (may_be_packed ? bytes - 1 : 0)) refuse_message();
}

const std::byte* TcpChannel::peek(uint64_t tag, size_t bytes, std::byte* destination) {
  std::byte* place = destination != nullptr ? destination : incoming_slot_;
  if (is_complete_) return place;
  // Only the header tells how long a message is that may be packed.
  receive(place, bytes < PackingPolicy::kSmallestPacked ? bytes : 0);
  if (arrived_ < sizeof incoming_) return nullptr;
  check_header(tag, bytes);
  const size_t packed = incoming_.packed_bytes;
  if (!receive(packed != 0 ? packed_slot_ : place, incoming_.length())) return nullptr;
  if (packed != 0 && !kernels().unpack(packed_slot_, packed, place, bytes)) {
    throw ChannelFault(peer(), "sent a damaged message, which cannot be unpacked");
  }
  is_complete_ = true;
  return place;
}

void TcpChannel::release() {
  arrived_ = 0;
  is_complete_ = false;
  heard_packs_floats_ = incoming_.packs_floats != 0;
}

bool TcpChannel::has_room() {
  if (queued_ == kSlots) flush();
  return queued_ < kSlots;
}

std::byte* TcpChannel::slot(size_t /*bytes*/, bool /*is_reply*/) {
  return outgoing_slot(queued_);
}

size_t TcpChannel::transmit(std::span<iovec> parts, size_t skip) {
  const msghdr message = message_after(parts, skip);
  const ssize_t count = sendmsg(socket_.get(), &message, MSG_DONTWAIT | MSG_NOSIGNAL);
  if (count < 0 && !is_transient(errno)) report_loss(false);
  moved_ |= count > 0;
  return count < 0 ? 0 : static_cast<size_t>(count);
}

// Empty if the message is to travel as it is.
std::span<const std::byte> TcpChannel::pack(Outgoing& message) {
  if (policy_.count(message.bytes)) policy_.observe(TcpProgress::of(socket_.get()).rate);
  const std::optional<Packing> packing = policy_.choose(message);
  if (!packing) return {};
  if (!message.packed.empty()) return message.packed;

  std::byte*& place = outgoing_slot(queued_);
  const bool is_taken = place == message.data;
  const size_t bytes =
      kernels().pack(*packing, message.data, message.bytes, is_taken ? spare_ : place);
  if (bytes != 0 && is_taken) std::swap(place, spare_);
  // A slower link's channel may want more than the zeros left out.
  if (message.packing && packing->float_bytes == message.packing->float_bytes) {
    message.packed = {place, bytes};
    if (bytes == 0) message.packing.reset();
  }
  return {place, bytes};
}

void TcpChannel::send(Outgoing& message, bool /*is_reply*/) {
  const std::span<const std::byte> packed = pack(message);
  Header& header = queue_[(oldest_ + queued_) % kSlots];
  said_packs_floats_ = policy_.packs_floats();
  header = {message.tag, static_cast<uint32_t>(message.bytes), said_packs_floats_,
            static_cast<uint32_t>(packed.size())};
  const std::byte* data = packed.empty() ? message.data : packed.data();
  const size_t bytes = header.length();
  if (wire_bytes_) {
    wire_bytes_->sent.fetch_add(sizeof header + bytes, std::memory_order_relaxed);
    wire_bytes_->unpacked.fetch_add(sizeof header + message.bytes, std::memory_order_relaxed);
  }

  size_t taken = 0;
  if (queued_ == 0 && bytes >= kDirectBytes) {
    std::array<iovec, 2> parts = {
        {{&header, sizeof header}, {const_cast<std::byte*>(data), bytes}}};
    const size_t sent = transmit(parts, 0);
    if (sent == sizeof header + bytes) return;
    oldest_sent_ = sent;
    taken = sent - std::min(sent, sizeof header);
  }
  std::byte* place = outgoing_slot(queued_++);
  if (place != data && bytes != 0) std::memcpy(place + taken, data + taken, bytes - taken);
}

bool TcpChannel::flush() {
  if (queued_ != 0) {
    std::array<iovec, 2 * kSlots> parts{};
    for (size_t i = 0; i < queued_; ++i) {
      Header& header = queue_[(oldest_ + i) % kSlots];
      parts[2 * i] = {&header, sizeof header};
      parts[2 * i + 1] = {outgoing_slot(i), header.length()};
    }
    oldest_sent_ += transmit(std::span(parts).first(2 * queued_), oldest_sent_);
    while (queued_ != 0 && oldest_sent_ >= sizeof(Header) + queue_[oldest_].length()) {
      oldest_sent_ -= sizeof(Header) + queue_[oldest_].length();
      // An emptied queue starts over, so that the same slot stays in the cache.
      oldest_ = --queued_ == 0 ? 0 : (oldest_ + 1) % kSlots;
    }
  }
  lacks_room_ = queued_ != 0;
  return queued_ == 0;
}

void TcpChannel::arm(std::vector<pollfd>& descriptors) {
  if (policy_.observes_waits()) {
    const auto progress = TcpProgress::of(socket_.get());
    if (progress.is_under_way) policy_.observe(progress.rate);
  }
  // Part of a message is of no use, and a wake-up for each packet costs more than its bytes do.
  if (lacks_data_ && std::exchange(low_water_, missing_) != missing_) {
    setsockopt(socket_.get(), SOL_SOCKET, SO_RCVLOWAT, &low_water_, sizeof low_water_);
  }
  const auto events = static_cast<short>((lacks_data_ ? POLLIN : 0) | (lacks_room_ ? POLLOUT : 0));
  if (events != 0) descriptors.push_back({socket_.get(), events, 0});
}

}  // namespace bucketline
