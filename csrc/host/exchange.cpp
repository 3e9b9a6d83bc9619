#include "host/exchange.h"

#include <cstdint>
#include <limits>

namespace bucketline {
namespace {

// A caller's tags end at half of it.
constexpr uint64_t kExchangeTag = std::numeric_limits<uint64_t>::max();
constexpr uint32_t kLongestExchangedText = 1U << 16U;

}  // namespace

std::vector<std::string> exchange_texts(Communicator& communicator, const std::string& own,
                                        const WaitCheck& check) {
  const Topology& topology = communicator.topology();
  const auto transfer = [&](Collective kind, int peer, void* data, size_t bytes) {
    Operation operation;
    operation.call.request = {.collective = kind, .root = peer};
    operation.call.output = SpanList(static_cast<std::byte*>(data), bytes);
    operation.call.tag = kExchangeTag;
    if (bytes != 0) communicator.run(operation, check);
  };
  // Both move a list's lengths, and then its texts in one piece.
  const auto send = [&](int peer, const std::vector<std::string>& texts) {
    std::vector<uint32_t> lengths;
    std::string joined;
    for (const std::string& each : texts) {
      lengths.push_back(static_cast<uint32_t>(each.size()));
      joined += each;
    }
    transfer(Collective::kSend, peer, lengths.data(), lengths.size() * sizeof(uint32_t));
    transfer(Collective::kSend, peer, joined.data(), joined.size());
  };
  const auto receive = [&](int peer, size_t count, std::vector<std::string>& texts) {
    std::vector<uint32_t> lengths(count);
    transfer(Collective::kRecv, peer, lengths.data(), count * sizeof(uint32_t));
    std::string joined;
    for (const uint32_t length : lengths) {
      if (length > kLongestExchangedText) throw Error("a rank's part in the set-up is too long");
      joined.resize(joined.size() + length);
    }
    transfer(Collective::kRecv, peer, joined.data(), joined.size());
    size_t at = 0;
    for (const uint32_t length : lengths) {
      texts.push_back(joined.substr(at, length));
      at += length;
    }
  };

  std::vector<std::string> texts;
  if (topology.rank != 0) {
    send(0, {own});
    receive(0, topology.size(), texts);
    return texts;
  }
  texts.push_back(own);
  for (int peer = 1; peer < topology.size(); ++peer) receive(peer, 1, texts);
  for (int peer = 1; peer < topology.size(); ++peer) send(peer, texts);
  return texts;
}

}  // namespace bucketline
