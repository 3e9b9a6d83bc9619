#include "host/size_agreement.h"

#include <algorithm>

#include "base/error.h"

namespace bucketline {
namespace {

uint64_t hash_of(uint64_t sender, uint64_t receiver, uint64_t count) {
  return mix(mix(mix(0, sender + 1), receiver + 1), count);
}

}  // namespace

const Call& SizeAgreement::begin(const Call& all_to_all) {
  const int ranks = topology_.size();
  if (notes_.empty()) {
    notes_.resize(ranks);
    call_.request.collective = Collective::kAllToAll;
    call_.output = call_.shards = SpanList(notes_.data(), notes_.size() * sizeof(Note));
    call_.output_sizes = call_.input_sizes = std::vector<size_t>(ranks, sizeof(Note));
  }
  uint64_t balance = 0;
  for (int peer = 0; peer < ranks; ++peer) {
    balance += hash_of(topology_.rank, peer, all_to_all.input_sizes[peer]) -
               hash_of(peer, topology_.rank, all_to_all.output_sizes[peer]);
  }
  for (int peer = 0; peer < ranks; ++peer) notes_[peer] = {all_to_all.input_sizes[peer], balance};
  return call_;
}

bool SizeAgreement::conclude(const Call& all_to_all) const {
  uint64_t balance = 0;
  for (int peer = 0; peer < topology_.size(); ++peer) {
    balance += notes_[peer].balance;
    if (notes_[peer].count == all_to_all.output_sizes[peer]) continue;
    const int sender = topology_.labels.of(peer);
    const int receiver = topology_.labels.of(topology_.rank);
    throw Error(
        {FailureKind::kMismatch,
         text("the ranks disagree on the sizes of an all_to_all on lane ", all_to_all.request.lane,
              ": rank ", sender, " sends count=", notes_[peer].count, " to rank ", receiver,
              ", which expects count=", all_to_all.output_sizes[peer]),
         {std::min(sender, receiver), std::max(sender, receiver)}});
  }
  return balance == 0;
}

}  // namespace bucketline
