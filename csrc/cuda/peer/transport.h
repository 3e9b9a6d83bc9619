#pragma once

#include <algorithm>
#include <atomic>
#include <mutex>
#include <span>
#include <vector>

#include "cuda/message.h"
#include "cuda/peer/arena.h"
#include "cuda/peer/stream_values.h"

namespace bucketline::cuda::peer {

// Moves one lane's messages between the GPUs of a host, by copies into the receivers' slots. For
// each tick in which one rank sends to another, their streams do this:
//
//   the receiver, once the slots are free    advances `credits`
//   the sender                               waits for that, copies, and advances `arrivals`
//   the receiver, before it reads the slots  waits for that
//
// CUDA's scheduler cannot see these waits. Each depends only on work of its own process that it
// also follows by stream order or by an event, so they end however the streams share a queue.
//
// One thread at a time may enqueue, while any other aborts.
class Transport {
 public:
  Transport(SlotKind kind, size_t slot_bytes, const Topology& topology);

  Arena& arena() { return arena_; }
  bool reaches(int rank) const { return std::ranges::binary_search(arena_.neighbours(), rank); }

  // One tick's messages. It offers the slots of all receives at once, and then sends.
  void enqueue(std::span<const Message> tick, cudaStream_t stream);
  // Later work on `stream` waits for what that tick receives. That depends on the tick's credits,
  // so a stream other than the tick's must first wait for an event behind them.
  void await_arrivals(cudaStream_t stream);

  // The neighbours that have yet to do their part in what was enqueued.
  std::vector<int> laggards() const;

  // Lets all waits pass, by plain stores and with no call to CUDA. A neighbour's late write undoes
  // that, so it has to be repeated until the streams are empty.
  void end_waits();
  // No waits are added after this. It blocks while a thread is inside CUDA with one.
  void stop();
  void require_running() const;

 private:
  // The values of one pair's counters once all that was enqueued has run.
  struct Ticks {
    std::atomic<uint32_t> sent{Counters::kStart};
    std::atomic<uint32_t> received{Counters::kStart};
  };

  void send_to(int peer, std::span<const Message> tick, cudaStream_t stream);

  int rank_;
  StreamValues values_;
  Arena arena_;
  std::vector<Ticks> ticks_;  // by rank
  std::vector<int> sources_;  // of the latest tick
  std::mutex enqueuing_;
  std::atomic<bool> stopped_{false};
};

}  // namespace bucketline::cuda::peer
