#include "cuda/peer/transport.h"

#include <algorithm>

#include "cuda/status.h"

namespace bucketline::cuda::peer {
namespace {

// The comparison is cyclic, so the largest value would not do. This one is ahead of every wait that
// is pending, and of those that are being enqueued.
constexpr uint32_t kFarAhead = uint32_t{1} << 30U;

bool is_behind(uint32_t& counter, uint32_t wanted) {
  return static_cast<int32_t>(std::atomic_ref(counter).load() - wanted) < 0;
}

}  // namespace

Transport::Transport(SlotKind kind, size_t slot_bytes, const Topology& topology)
    : rank_(topology.rank), arena_(kind, slot_bytes, topology), ticks_(topology.size()) {}

void Transport::enqueue(std::span<const Message> tick, cudaStream_t stream) {
  const std::lock_guard lock(enqueuing_);
  require_running();
  sources_.clear();
  for (const Message& message : tick) {
    const int peer = message.peer;
    if (message.is_send || std::ranges::count(sources_, peer) != 0) continue;
    sources_.push_back(peer);
    values_.write(stream, &arena_.counters(peer, rank_)->credits, ++ticks_[peer].received);
  }
  // Each rank starts with the next, so that they do not all send to the same one at once.
  const std::vector<int>& peers = arena_.neighbours();
  const size_t next = std::ranges::upper_bound(peers, rank_) - peers.begin();
  for (size_t i = 0; i < peers.size(); ++i) send_to(peers[(next + i) % peers.size()], tick, stream);
}

void Transport::send_to(int peer, std::span<const Message> tick, cudaStream_t stream) {
  const auto is_due = [&](const Message& each) { return each.is_send && each.peer == peer; };
  if (std::ranges::none_of(tick, is_due)) return;
  const uint32_t number = ++ticks_[peer].sent;
  values_.wait(stream, &arena_.counters(rank_, peer)->credits, number);
  for (const Message& message : tick) {
    if (is_due(message)) {
      copy_async(arena_.slots(peer) + message.landing, message.data, message.bytes, stream);
    }
  }
  values_.write(stream, &arena_.counters(peer, rank_)->arrivals, number);
}

void Transport::await_arrivals(cudaStream_t stream) {
  const std::lock_guard lock(enqueuing_);
  require_running();
  for (const int peer : sources_) {
    values_.wait_for_data(stream, &arena_.counters(rank_, peer)->arrivals, ticks_[peer].received);
  }
}

std::vector<int> Transport::laggards() const {
  std::vector<int> late = arena_.neighbours();
  std::erase_if(late, [&](int peer) {
    Counters& counters = arena_.own_counters_on_host(peer);
    return !is_behind(counters.credits, ticks_[peer].sent) &&
           !is_behind(counters.arrivals, ticks_[peer].received);
  });
  return late;
}

void Transport::end_waits() {
  for (const int peer : arena_.neighbours()) {
    Counters& counters = arena_.own_counters_on_host(peer);
    std::atomic_ref(counters.credits).store(ticks_[peer].sent + kFarAhead);
    std::atomic_ref(counters.arrivals).store(ticks_[peer].received + kFarAhead);
  }
}

void Transport::stop() {
  stopped_ = true;
  const std::lock_guard lock(enqueuing_);
}

void Transport::require_running() const {
  if (stopped_) throw Error("the lane was aborted");
}

}  // namespace bucketline::cuda::peer
