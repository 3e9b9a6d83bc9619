#include "cuda/peer/arena.h"

#include <utility>

#include "call/shares.h"
#include "cuda/exchange.h"
#include "cuda/status.h"

namespace bucketline::cuda::peer {
namespace {

struct Offer {
  Handover::Address address;
  cudaIpcMemHandle_t device_slots;
};

}  // namespace

Arena::Arena(SlotKind kind, size_t slot_bytes, Topology topology)
    : kind_(kind),
      slot_bytes_(slot_bytes),
      topology_(std::move(topology)),
      counter_bytes_(round_up(topology_.size() * sizeof(Counters), kPageBytes)),
      file_bytes_(counter_bytes_ +
                  (kind == SlotKind::kHost ? round_up(slot_bytes, kPageBytes) : 0)),
      file_(create_memory_file(file_bytes_)),
      own_(file_, file_bytes_),
      device_slots_(kind == SlotKind::kDevice ? allocate(slot_bytes) : nullptr) {
  for (int rank = 0; rank < topology_.size(); ++rank) {
    if (rank == topology_.rank || topology_.hosts[rank] != topology_.hosts[topology_.rank])
      continue;
    neighbours_.push_back(rank);
    own_counters_on_host(rank) = {};
  }
}

std::string Arena::offer() const {
  Offer offer{.address = handover_.address(), .device_slots = {}};
  if (device_slots_) {
    require_success(cudaIpcGetMemHandle(&offer.device_slots, device_slots_.get()),
                    "export the slots");
  }
  return to_hex(offer);
}

void Arena::lend(const std::vector<std::string>& offers) {
  for (const int rank : neighbours_) {
    handover_.send(topology_.rank, file_, from_hex<Offer>(offers[rank]).address);
  }
  file_ = {};
}

void Arena::borrow(const std::vector<std::string>& offers) {
  const std::map<int, Descriptor> files = handover_.receive(topology_.size());
  for (const int rank : neighbours_) {
    if (!files.contains(rank)) throw Error(text("rank ", rank, "'s shared memory did not arrive"));
    View& view = borrowed_.try_emplace(rank, files.at(rank), file_bytes_).first->second;
    if (kind_ == SlotKind::kHost) continue;
    void* slots = nullptr;
    require_success(cudaIpcOpenMemHandle(&slots, from_hex<Offer>(offers[rank]).device_slots,
                                         cudaIpcMemLazyEnablePeerAccess),
                    text("open the memory of rank ", rank, "'s GPU").c_str());
    view.imported.reset(static_cast<std::byte*>(slots));
  }
}

std::byte* Arena::slots(int owner) const {
  const bool is_own = owner == topology_.rank;
  const View& view = is_own ? own_ : borrowed_.at(owner);
  if (kind_ == SlotKind::kHost) return view.pinned.on_device() + counter_bytes_;
  return is_own ? device_slots_.get() : view.imported.get();
}

Counters* Arena::counters(int owner, int writer) const {
  const View& view = owner == topology_.rank ? own_ : borrowed_.at(owner);
  return reinterpret_cast<Counters*>(view.pinned.on_device()) + writer;
}

Counters& Arena::own_counters_on_host(int writer) const {
  return reinterpret_cast<Counters*>(own_.mapping.data())[writer];
}

void Arena::give_back() {
  borrowed_.clear();
  handover_.give_back();
}

}  // namespace bucketline::cuda::peer
