#include "cuda/peer/patterns.h"

#include <algorithm>
#include <chrono>
#include <optional>
#include <thread>
#include <vector>

#include "cuda/kernels/kernels.h"
#include "cuda/status.h"

namespace bucketline::cuda::peer {
namespace {

constexpr size_t kRounds = 32;
constexpr size_t kSlotsForEachSender = 2;
constexpr size_t kLargestBlock = size_t{128} << 10U;
constexpr size_t kAlignment = 256;
constexpr std::chrono::microseconds kNap(50);

using Words = std::vector<uint64_t>;

// No two words of a test are equal, and an odd factor keeps them so while it stirs all their bits.
void append_pattern(Words& words, size_t bytes, uint64_t from, uint64_t to, uint64_t round) {
  const uint64_t first = from << 48U | to << 32U | round << 24U;
  for (uint64_t i = 1; i <= bytes / sizeof(uint64_t); ++i) {
    words.push_back((first + i) * 0x9e3779b97f4a7c15);
  }
}

template <typename Action>
void until_idle(const Transport& transport, cudaStream_t stream, const WaitCheck& check,
                Action meanwhile) {
  for (double checked = now(); !is_idle(stream); std::this_thread::sleep_for(kNap)) {
    transport.require_running();
    meanwhile();
    if (check && now() - checked > kCheckInterval) {
      check();
      checked = now();
    }
  }
}

// The slots are spread over the whole arena. Drivers move small blocks in another way than large
// ones, and collectives read slots with kernels and with copies, so the rounds try each in turn.
class PatternTest {
 public:
  PatternTest(Transport& transport, const Workspace& workspace)
      : transport_(transport),
        arena_(transport.arena()),
        stream_(workspace.stream),
        ranks_(arena_.neighbours().size() + 1),
        stride_(arena_.slot_bytes() / (kSlotsForEachSender * ranks_) / kAlignment * kAlignment),
        block_(std::min({kLargestBlock, stride_, workspace.memory.size() / (2 * ranks_)}) /
               kAlignment * kAlignment),
        pooled_(arena_.kind() == SlotKind::kDevice ? allocate_from_pool(ranks_ * block_, stream_)
                                                   : nullptr),
        outgoing_(pooled_ ? pooled_.get() : workspace.memory.data()),
        incoming_(workspace.memory.data() + ranks_ * block_) {}

  void enqueue(size_t round) {
    const int rank = arena_.rank();
    const size_t block = block_in(round);
    Words patterns;
    std::vector<Message> tick;
    std::vector<kernels::Copy> copies;
    for (const int peer : arena_.neighbours()) {
      const size_t offset = copies.size() * block;
      std::byte* slot = arena_.slots(rank) + landing(peer, round);
      append_pattern(patterns, block, rank, peer, round);
      tick.push_back({true, peer, outgoing_ + offset, block, landing(rank, round)});
      tick.push_back({false, peer, slot, block});
      copies.push_back({slot, incoming_ + offset, block});
    }
    copy_and_wait(outgoing_, patterns.data(), block);
    transport_.enqueue(tick, stream_);
    transport_.await_arrivals(stream_);
    if (round / kSlotsForEachSender % 2 == 0) return kernels::copy(copies, {}, stream_);
    for (const auto& [slot, target, bytes] : copies) copy_async(target, slot, bytes, stream_);
  }

  // The first neighbour whose pattern has not arrived as it was sent.
  std::optional<int> garbled_sender(size_t round) const {
    const size_t block = block_in(round);
    Words arrived((ranks_ - 1) * block / sizeof(uint64_t));
    copy_and_wait(arrived.data(), incoming_, block);
    Words expected;
    for (const int peer : arena_.neighbours()) {
      append_pattern(expected, block, peer, arena_.rank(), round);
    }
    const size_t same = std::ranges::mismatch(arrived, expected).in1 - arrived.begin();
    if (same == arrived.size()) return std::nullopt;
    return arena_.neighbours()[same * sizeof(uint64_t) / block];
  }

 private:
  size_t block_in(size_t round) const { return round % 3 == 2 ? kAlignment : block_; }

  size_t landing(int sender, size_t round) const {
    const auto is_before = [&](int other) { return other < sender; };
    const size_t place =
        std::ranges::count_if(arena_.neighbours(), is_before) + (is_before(arena_.rank()) ? 1 : 0);
    return (place * kSlotsForEachSender + round % kSlotsForEachSender) * stride_;
  }

  void copy_and_wait(void* to, const void* from, size_t block) const {
    copy_async(to, from, (ranks_ - 1) * block, stream_);
    require_success(cudaStreamSynchronize(stream_), "copy a test pattern");
  }

  Transport& transport_;
  const Arena& arena_;
  cudaStream_t stream_;
  size_t ranks_;  // on this host
  size_t stride_;
  size_t block_;
  // Torch's tensors can lie in mapped memory, from which a driver may refuse to copy to another
  // GPU. cudaMemcpyPeerAsync would do it, but needs a context, and so memory, on every other GPU.
  PooledMemory pooled_;
  std::byte* outgoing_;
  std::byte* incoming_;
};

}  // namespace

// One round at a time, since a host that filled CUDA's queue could not keep the deadline.
void pass_patterns(Transport& transport, const Workspace& workspace, double seconds,
                   const WaitCheck& check) {
  if (transport.arena().neighbours().empty()) return;
  PatternTest test(transport, workspace);
  const double deadline = now() + seconds;
  std::optional<int> garbled;
  for (size_t round = 0; round < kRounds; ++round) {
    test.enqueue(round);
    until_idle(transport, workspace.stream, check, [&] {
      if (now() < deadline) return;
      const std::vector<int> late = transport.laggards();
      throw Error(text("the test did not end within ", seconds, " s",
                       late.empty() ? "" : ", waiting for " + list_ranks(late)));
    });
    // It carries on regardless, or its neighbours would have to wait for the deadline.
    if (!garbled) garbled = test.garbled_sender(round);
  }
  if (garbled)
    throw Error(text("a pattern from rank ", *garbled, " did not arrive as it was sent"));
}

void drain(Transport& transport, cudaStream_t stream, const WaitCheck& check) {
  until_idle(transport, stream, check, [&] { transport.end_waits(); });
}

}  // namespace bucketline::cuda::peer
