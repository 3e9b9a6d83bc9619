#include "schedule/personalized.h"

#include "schedule/algorithms/algorithms.h"

namespace bucketline {
namespace {

// A root numbers its chunks by the other rank, and so does every rank of an all-to-all. The other
// ranks of a gather or a scatter have only the chunk with their own number.
Schedule personalized(const Role& role) {
  const auto sends = [&](int sender, int receiver) {
    if (role.collective == Collective::kGather) return receiver == role.root;
    return role.collective == Collective::kAllToAll || sender == role.root;
  };
  const bool has_all_chunks = role.collective == Collective::kAllToAll || role.rank == role.root;
  const auto chunk_for = [&](int peer) { return has_all_chunks ? peer : role.rank; };

  Schedule schedule{.chunks = role.size};
  // Each starts after itself, so that the ranks do not all send to the same one first.
  for (int gap = 1; gap < role.size; ++gap) {
    const int peer = role.wrap(role.rank + gap);
    if (!sends(role.rank, peer)) continue;
    schedule.steps.push_back(algorithms::send(0, chunk_for(peer), Buffer::kInput, peer));
  }
  if (has_all_chunks) {
    schedule.steps.push_back(algorithms::store(0, role.rank, local(Buffer::kInput)));
  }
  for (int gap = 1; gap < role.size; ++gap) {
    const int peer = role.wrap(role.rank - gap);
    if (!sends(peer, role.rank)) continue;
    schedule.steps.push_back(algorithms::store(1, chunk_for(peer), from(peer)));
  }
  return schedule;
}

}  // namespace

const Form& personalized_form() {
  static constexpr Form kForm{.algorithm = Algorithm::kDirect, .steps = personalized};
  return kForm;
}

}  // namespace bucketline
