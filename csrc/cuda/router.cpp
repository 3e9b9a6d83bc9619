#include "cuda/router.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "cuda/driver.h"
#include "cuda/status.h"

namespace bucketline::cuda {
namespace {

constexpr char kProblem = '!';

// One rank's offer, or what kept it from making one.
template <typename Step>
std::string offer_of(Step step) {
  try {
    return step();
  } catch (const Error& error) {
    return text(kProblem, error.what());
  }
}

std::string first_problem(const std::vector<std::string>& offers) {
  for (size_t rank = 0; rank < offers.size(); ++rank) {
    if (offers[rank].starts_with(kProblem)) {
      return text("on rank ", rank, ", ", offers[rank].substr(1));
    }
  }
  return {};
}

std::string first_shared_gpu(const std::vector<std::string>& gpus) {
  for (size_t rank = 0; rank < gpus.size(); ++rank) {
    const size_t first = std::ranges::find(gpus, gpus[rank]) - gpus.begin();
    if (first == rank) continue;
    return text("ranks ", first, " and ", rank, " share a GPU, which NCCL refuses");
  }
  return {};
}

}  // namespace

void Router::connect(Lane& lane, const Request& request, const Exchange& exchange,
                     const WaitCheck& check) {
  if (settings_.topology.size() == 1) return;
  survey(exchange);
  if (routed_.insert(&lane).second) connect_neighbours(lane, exchange, check);
  const bool within_hosts = !lane.peers() && settings_.topology.most_ranks_on_a_host() > 1;
  const bool between_hosts = settings_.spans_hosts() && !settings_.over_tcp;
  const bool needs_nccl = within_hosts || between_hosts || request.algorithm == Algorithm::kNccl;
  if (!needs_nccl || lane.has_nccl()) return;
  if (!nccl_serves()) {
    throw Error(text(between_hosts ? "a job on several hosts" : "algorithm 'nccl'",
                     " needs NCCL, but ", lack_of_nccl_,
                     between_hosts ? ". gpu_network='tcp' does without it" : ""));
  }
  lane.connect_nccl(exchange, check);
}

// It is asked beforehand, since a rank that fails inside NCCL's set-up leaves the others stuck.
std::string Router::obstacle_to_another_lane(const Exchange& exchange) {
  const bool is_alone = settings_.topology.size() == 1;
  if (!is_alone) survey(exchange);
  const size_t room = settings_.lane_bytes() +
                      (slots_ == SlotKind::kDevice ? settings_.arena_bytes : 0) +
                      (nccl_serves() ? settings_.room_for_nccl : 0);
  std::string own;
  if (free_memory() < room) own = "does not fit in some rank's GPU memory";
  if (!is_alone && nccl_serves() && !settings_.orders_launches) {
    own = "could deadlock unless all ranks start with NCCL_LAUNCH_ORDER_IMPLICIT=1";
  }
  return std::ranges::max(exchange(own));
}

void Router::survey(const Exchange& exchange) {
  if (std::exchange(has_surveyed_, true)) return;
  const Topology& topology = settings_.topology;
  const bool has_neighbours = topology.most_ranks_on_a_host() > 1;
  if (settings_.transport == TransportChoice::kNccl && has_neighbours) return;
  // NCCL would connect all hosts, only to copy within each.
  if (settings_.over_tcp) {
    lack_of_nccl_ = "gpu_network='tcp' uses NCCL only with gpu_transport='nccl'";
    if (has_neighbours) slots_ = settings_.first_slots;
    return;
  }
  const bool has_nccl = settings_.lack_of_nccl.empty();
  const std::vector<std::string> gpus =
      exchange(has_nccl ? text(topology.hosts[topology.rank], " ", settings_.nccl_host, " ",
                               uuid_of(settings_.device))
                        : kProblem + settings_.lack_of_nccl);
  lack_of_nccl_ = first_problem(gpus);
  if (nccl_serves()) lack_of_nccl_ = first_shared_gpu(gpus);
  const bool is_wanted = settings_.transport == TransportChoice::kPeer || !nccl_serves();
  if (is_wanted && has_neighbours) slots_ = settings_.first_slots;
}

void Router::connect_neighbours(Lane& lane, const Exchange& exchange, const WaitCheck& check) {
  std::string fallback_cause;
  while (slots_) {
    const std::string problem = try_slots(*slots_, lane, exchange, check);
    if (problem.empty()) break;
    const bool was_on_device = slots_ == SlotKind::kDevice;
    fallback_cause += text(fallback_cause.empty() ? "" : " ", was_on_device ? "Device" : "Host",
                           " slots failed: ", problem, ".");
    slots_ = was_on_device ? std::optional(SlotKind::kHost) : std::nullopt;
  }
  if (!slots_ && !fallback_cause.empty() && !nccl_serves()) {
    throw Error(text("the GPUs cannot reach each other. ", fallback_cause, " And ", lack_of_nccl_));
  }
  if (listener_) listener_({slots_, nccl_serves(), fallback_cause});
}

// Returns what went wrong, which is the same on all ranks. A rank that meets a problem still comes
// to the next exchange, so that all give up together.
std::string Router::try_slots(SlotKind kind, Lane& lane, const Exchange& exchange,
                              const WaitCheck& check) const {
  std::shared_ptr<peer::Transport> peers;
  const std::vector<std::string> offers = exchange(offer_of([&] {
    peers = std::make_shared<peer::Transport>(kind, settings_.arena_bytes, settings_.topology);
    lane.set_peers(peers);
    return peers->arena().offer();
  }));
  std::string problem = first_problem(offers);
  const auto together = [&](auto step) {
    if (!problem.empty()) return;
    problem = first_problem(exchange(offer_of([&] { return step(), std::string(); })));
  };
  together([&] { peers->arena().lend(offers); });
  together([&] {
    peers->arena().borrow(offers);
    // Earlier work could hold up the test's stream, and must not count against its deadline.
    require_success(cudaDeviceSynchronize(), "finish earlier work");
  });
  together([&] { pass_patterns(*peers, lane.workspace(), settings_.seconds_for_patterns, check); });
  if (problem.empty()) return problem;

  if (peers) {
    drain(*peers, lane.workspace().stream, check);
    peers->arena().give_back();
  }
  exchange({});
  lane.set_peers(nullptr);
  return problem;
}

}  // namespace bucketline::cuda
