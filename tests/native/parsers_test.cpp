// Runs the fuzz target on seeded damage to valid messages, so that it needs no libFuzzer.
#include <doctest/doctest.h>

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <string>
#include <vector>

#include "control/messages.h"
#include "host/transfers/frame.h"
#include "kernels/kernels.h"
#include "seeded.h"
#include "transport/setup/handshake.h"
#include "transport/tcp/tcp_channel.h"

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size);

namespace bucketline::testing {
namespace {

template <typename Value>
std::string bytes_of(const Value& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// A peer's part in the fuzz target's send and two receives, as it travels over TCP.
std::string three_transfers() {
  const auto frame = [](Frame::Kind kind) {
    return bytes_of(std::array<uint64_t, 2>{Frame::kChannelTag, sizeof(Frame)}) +
           bytes_of(Frame{kind, static_cast<uint32_t>(DType::kUInt8), 5, {}});
  };
  const std::string send = frame(Frame::Kind::kSend) + frame(Frame::Kind::kData) +
                           bytes_of(std::array<uint64_t, 2>{Frame::kBlockChannelTag, 5}) + "hello";
  return frame(Frame::Kind::kReceive) + send + send;
}

constexpr uint32_t kPackedFrom = 4096;

// As it travels over TCP, with a header that is wrong by `excess` bytes.
std::string packed_message(uint32_t excess = 0) {
  std::vector<float> values(kPackedFrom / sizeof(float));
  for (size_t i = 100; i < values.size(); ++i) values[i] = static_cast<float>(i * i % 777);
  std::string packed(kPackedFrom, 0);
  packed.resize(kernels().pack({4}, reinterpret_cast<const std::byte*>(values.data()), kPackedFrom,
                               reinterpret_cast<std::byte*>(packed.data())));
  const auto claimed = static_cast<uint32_t>(packed.size() + excess);
  return bytes_of(std::array<uint32_t, 4>{0, 0, kPackedFrom, claimed}) + packed;
}

TEST_CASE("a packed message of the wrong length is its sender's fault") {
  const auto blamed_for = [](const std::string& bytes) {
    std::array<int, 2> ends{};
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0);
    TcpChannel channel(5, {ends[0], ""}, kPackedFrom);
    const Descriptor sender(ends[1], "");
    REQUIRE(write(sender.get(), bytes.data(), bytes.size()) > 0);
    try {
      return channel.peek(0, kPackedFrom, nullptr) != nullptr ? -1 : -2;
    } catch (const ChannelFault& fault) {
      return fault.peer;
    }
  };
  CHECK(blamed_for(packed_message()) == -1);
  for (const uint32_t excess : {1U, -1U, kPackedFrom, 1U << 31U}) {
    CHECK(blamed_for(packed_message(excess) + "next") == 5);
  }
}

TEST_CASE("damaged messages do no harm") {
  const std::array samples = {
      bytes_of(Hello{{}, 2, 1}),
      serialize(Report{Report::Reason::kAnswer, {{1, 7, {}}, {}}}) +
          serialize(Audit{.digest = {1, 2}}) +
          serialize(Cause{4, {FailureKind::kPeer, "rank 1 died", {1}}}) +
          serialize(Failure{FailureKind::kPeer, "rank 2 died", {2}}),
      bytes_of(std::array<uint64_t, 2>{0, 5}) + "hello",
      three_transfers(),
      packed_message(),
  };
  std::mt19937 random = seeded(1);
  for (size_t trial = 0; trial < 8000; ++trial) {
    std::string bytes = samples[trial % samples.size()];
    bytes += bytes.substr(0, random() % bytes.size());
    for (size_t flips = random() % 4; flips > 0; --flips) {
      bytes[random() % bytes.size()] = static_cast<char>(random() >> random() % 32);
    }
    LLVMFuzzerTestOneInput(bytes.data(), bytes.size());
  }
}

bool is_refused(const std::string& bytes) {
  MessageParser parser(3, 2);
  parser.feed(bytes);
  try {
    parser.next();
    return false;
  } catch (const Error&) {
    return true;
  }
}

TEST_CASE("lengths and values are checked") {
  REQUIRE(!is_refused(serialize(Failure{FailureKind::kPeer, "gone", {2}})));
  REQUIRE(is_refused(serialize(Failure{FailureKind::kPeer, "gone", {3}})));
  REQUIRE(is_refused(serialize(Report{Report::Reason::kAnswer, {{}}})));
  REQUIRE(is_refused(serialize(Report{Report::Reason::kAnswer, {{}, {1, 0, {.on_gpu = 2}}}})));
  REQUIRE((!is_refused(serialize(Audit{.lane = 1})) && is_refused(serialize(Audit{.lane = 2}))));
  REQUIRE((is_refused(bytes_of(uint32_t{0})) && is_refused(bytes_of(~uint32_t{0}))));

  const auto admits = [](const Hello& hello) {
    return parse_hello(std::as_bytes(std::span(&hello, 1)), {9}, 3, 2).has_value();
  };
  REQUIRE((admits({{9}, 2, 2}) && !admits({{9, 1}, 2, 2}) && !admits({{9}, 3, 2}) &&
           !admits({{9}, 2, 3})));
}

}  // namespace
}  // namespace bucketline::testing
