#include "transport/tcp/tcp_channel.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "base/error.h"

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

TcpChannel::TcpChannel(int peer, Descriptor socket, size_t slot_bytes)
    : Channel(peer, false),
      socket_(std::move(socket)),
      slot_bytes_(slot_bytes),
      slots_((kSlots + 1) * slot_bytes) {}

void TcpChannel::report_loss(bool closed) const {
  if (closed) throw ChannelFault(peer(), "closed its connection");
  throw ChannelFault(peer(), text("lost its connection: ", std::generic_category().message(errno)));
}

const std::byte* TcpChannel::peek(uint64_t tag, size_t bytes, std::byte* destination) {
  std::byte* place = destination != nullptr ? destination : slots_.data() + kSlots * slot_bytes_;
  const size_t total = sizeof incoming_ + bytes;
  if (arrived_ < total) {
    // Only the expected length is read, whatever the header claims.
    std::array<iovec, 2> parts = {{{&incoming_, sizeof incoming_}, {place, bytes}}};
    msghdr message = message_after(parts, arrived_);
    const ssize_t count = recvmsg(socket_.get(), &message, MSG_DONTWAIT);
    if (count == 0 || (count < 0 && !is_transient(errno))) report_loss(count == 0);
    if (count > 0) {
      arrived_ += static_cast<size_t>(count);
      moved_ = true;
    }
    if (arrived_ >= sizeof incoming_ && (incoming_.tag != tag || incoming_.bytes != bytes)) {
      refuse_message();
    }
  }
  missing_ = static_cast<int>(total - arrived_);
  lacks_data_ = missing_ != 0;
  return lacks_data_ ? nullptr : place;
}

std::byte* TcpChannel::outgoing_slot(size_t number) const {
  return slots_.data() + (oldest_ + number) % kSlots * slot_bytes_;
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

void TcpChannel::send(uint64_t tag, const std::byte* data, size_t bytes, bool /*is_reply*/) {
  Header& header = queue_[(oldest_ + queued_) % kSlots];
  header = {tag, bytes};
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
      parts[2 * i + 1] = {outgoing_slot(i), header.bytes};
    }
    oldest_sent_ += transmit(std::span(parts).first(2 * queued_), oldest_sent_);
    while (queued_ != 0 && oldest_sent_ >= sizeof(Header) + queue_[oldest_].bytes) {
      oldest_sent_ -= sizeof(Header) + queue_[oldest_].bytes;
      // An emptied queue starts over, so that the same slot stays in the cache.
      oldest_ = --queued_ == 0 ? 0 : (oldest_ + 1) % kSlots;
    }
  }
  lacks_room_ = queued_ != 0;
  return queued_ == 0;
}

void TcpChannel::arm(std::vector<pollfd>& descriptors) {
  // Part of a message is of no use, and a wake-up for each packet costs more than its bytes do.
  if (lacks_data_ && std::exchange(low_water_, missing_) != missing_) {
    setsockopt(socket_.get(), SOL_SOCKET, SO_RCVLOWAT, &low_water_, sizeof low_water_);
  }
  const auto events = static_cast<short>((lacks_data_ ? POLLIN : 0) | (lacks_room_ ? POLLOUT : 0));
  if (events != 0) descriptors.push_back({socket_.get(), events, 0});
}

}  // namespace bucketline
