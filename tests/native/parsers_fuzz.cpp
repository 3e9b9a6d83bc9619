// A libFuzzer target for everything that reads bytes from another process: the handshake, the
// control messages, TCP messages, packed or not, and the frames of sends and receives. `make fuzz`
// runs it.
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "control/auditor.h"
#include "control/judge.h"
#include "control/messages.h"
#include "host/transfers/peer_transfers.h"
#include "kernels/kernels.h"
#include "transport/setup/handshake.h"
#include "transport/tcp/tcp_channel.h"

namespace bucketline::testing {
namespace {

// A crash is how a fuzzer hears of a fault.
void require(bool condition) {
  if (!condition) std::abort();
}

constexpr int kWorldSize = 3;
constexpr size_t kLanes = 2;

// A socket that delivers these bytes and then ends, and its other end, which takes what is sent.
struct Delivery {
  explicit Delivery(std::span<const char> bytes) {
    std::array<int, 2> ends{};
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0);
    socket = {ends[0], ""};
    other_end = {ends[1], ""};
    require(write(ends[1], bytes.data(), bytes.size()) >= 0 && shutdown(ends[1], SHUT_WR) == 0);
  }

  Descriptor socket;
  Descriptor other_end;
};

void as_handshake(std::span<const char> bytes) {
  const Delivery delivery(bytes);
  HelloReader reader;
  HelloReader::State state = HelloReader::State::kIncomplete;
  while (state == HelloReader::State::kIncomplete) state = reader.read(delivery.socket);
  if (state == HelloReader::State::kClosed) return;
  if (const auto hello = parse_hello(reader.bytes(), {}, kWorldSize, kLanes)) {
    require(std::ranges::count(bytes.first(sizeof(Secret)), 0) == sizeof(Secret));
    require(hello->rank < kWorldSize && hello->purpose <= kLanes);
  }
}

void as_control_messages(std::span<const char> bytes) {
  MessageParser parser(kWorldSize, kLanes);
  Judge judge(0, {"a", "b", "c"}, kLanes, {});
  Auditor auditor(0, kWorldSize, {});
  for (int call = 0; call < 3; ++call) auditor.record(0, {.on_gpu = 1});
  std::vector<LaneStatus> lanes(kLanes);
  std::vector<LaneStatus> transfers(kWorldSize);
  lanes[0].start({});
  transfers[1].start({.collective = Collective::kRecv});
  transfers[1].count_waiters(1);
  std::string understood;
  try {
    for (size_t at = 0; at < bytes.size(); at += 7) {
      parser.feed(bytes.subspan(at, std::min<size_t>(7, bytes.size() - at)));
      while (const auto message = parser.next()) {
        understood += serialize(*message);
        if (const auto* report = std::get_if<Report>(&*message)) judge.hear(1, *report);
        if (const auto* audit = std::get_if<Audit>(&*message)) {
          require(auditor.answer(*audit).digest.count <= 3);
          auditor.hear(1, *audit);
          auditor.rule(static_cast<double>(at));
        }
        for (int tick = 0; tick < 4; ++tick) judge.rule(1, lanes, transfers);
      }
    }
  } catch (const Error& error) {
    require(std::string_view(error.what()).starts_with("malformed"));
  }
  require(std::string_view(bytes.data(), bytes.size()).starts_with(understood));
}

void as_tcp_messages(std::span<const char> bytes) {
  constexpr size_t kExpected = 5;
  constexpr size_t kHeader = 16;
  TcpChannel channel(1, Delivery(bytes).socket, 4096);
  std::vector<std::byte> destination(kExpected);
  try {
    for (size_t at = 0;; at += kHeader + kExpected) {
      while (channel.peek(0, kExpected, destination.data()) == nullptr) {
      }
      require(bytes[at + 8] == kExpected);
      require(std::memcmp(destination.data(), &bytes[at + kHeader], kExpected) == 0);
      channel.release();
    }
  } catch (const ChannelFault& fault) {
    require(fault.peer == 1);
  }
}

void as_packed_tcp_messages(std::span<const char> bytes) {
  constexpr size_t kExpected = 4096;
  TcpChannel channel(1, Delivery(bytes).socket, kExpected);
  std::vector<std::byte> destination(kExpected);
  try {
    while (true) {
      if (channel.peek(0, kExpected, destination.data()) != nullptr) channel.release();
    }
  } catch (const ChannelFault& fault) {
    require(fault.peer == 1);
  }
}

// Every build refuses the message, or reads the same data from it.
void unpack_in_all_builds(const std::vector<std::byte>& packed, size_t bytes) {
  std::optional<std::vector<std::byte>> first;
  for (const Kernels* build : usable_kernels()) {
    std::vector data(bytes, std::byte{first ? uint8_t{1} : uint8_t{2}});
    if (!build->unpack(packed.data(), packed.size(), data.data(), bytes)) data.clear();
    if (!first) first = data;
    require(data == *first);
  }
}

// Both as a packed message, and as data that is packed and then damaged, which reaches deeper.
void as_lossless_input(std::span<const char> bytes) {
  struct Choices {
    uint16_t length;
    uint16_t damaged_at;
    uint8_t damage;
    uint8_t packing;
  } choices{};
  if (bytes.size() <= sizeof choices) return;
  std::memcpy(&choices, bytes.data(), sizeof choices);
  const auto rest = std::as_bytes(bytes.subspan(sizeof choices));
  unpack_in_all_builds({rest.begin(), rest.end()}, choices.length);

  std::vector<std::byte> data(choices.length % 20000 + 1);
  for (size_t i = 0; i < data.size(); ++i) data[i] = rest[i % rest.size()];
  std::vector<std::byte> room(data.size());
  const Packing packing{1U << choices.packing % 4U & ~1U, choices.packing / 4U | 1U};
  const size_t length = kernels().pack(packing, data.data(), data.size(), room.data());
  if (length == 0) return;
  std::vector packed(room.data(), room.data() + length);
  require(kernels().unpack(packed.data(), length, room.data(), room.size()) && room == data);
  packed[choices.damaged_at % length] ^= std::byte{choices.damage};
  unpack_in_all_builds(packed, data.size());
}

// Whatever the peer says, a send's memory stays as it is, and a receive gets only the peer's bytes.
void as_frames(std::span<const char> bytes) {
  const std::string pristine = "(own)";
  std::array<std::vector<char>, 3> memories;
  std::array<Operation, 3> operations;
  const Topology topology{0, {0, 1}};
  LaneStatus status;
  Delivery delivery(bytes);
  PeerTransfers transfers(
      topology, std::make_unique<TcpChannel>(1, std::move(delivery.socket), 4096), 4096, status);
  for (size_t i = 0; i < operations.size(); ++i) {
    memories[i].assign(pristine.begin(), pristine.end());
    Call& call = operations[i].call;
    call.request.collective = i == 0 ? Collective::kSend : Collective::kRecv;
    call.output = SpanList(memories[i].data(), memories[i].size());
    operations[i].signature = call.signature();
    transfers.post(operations[i]);
  }
  std::vector<Operation*> ended;
  try {
    while (!transfers.is_idle()) transfers.advance(false, ended);
  } catch (const ChannelFault& fault) {
    require(fault.peer == 1);
  } catch (const Error& error) {
    require(error.failure().kind == FailureKind::kMismatch);
  }
  for (size_t i = 1; i < operations.size(); ++i) {
    if (std::ranges::count(ended, &operations[i]) == 0) continue;
    // Clang 14 cannot compile std::ranges::search with libstdc++.
    const std::string_view received(memories[i].data(), memories[i].size());
    require(std::string_view(bytes.data(), bytes.size()).find(received) != std::string_view::npos);
  }
  transfers.abandon(ended);
  require(ended.size() == operations.size() && std::ranges::equal(memories[0], pristine));
}

}  // namespace
}  // namespace bucketline::testing

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  const std::span bytes(data, std::min<size_t>(size, 8192));
  bucketline::testing::as_handshake(bytes);
  bucketline::testing::as_control_messages(bytes);
  bucketline::testing::as_tcp_messages(bytes);
  bucketline::testing::as_packed_tcp_messages(bytes);
  bucketline::testing::as_lossless_input(bytes);
  bucketline::testing::as_frames(bytes);
  return 0;
}
