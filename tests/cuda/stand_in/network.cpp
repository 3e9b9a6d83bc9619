#include "network.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "base/error.h"

namespace bucketline::stand_in {
namespace {

using cuda::Message;
using cuda::nccl::Comm;

// Like NCCL, it reads the variable once, at the process's first launch.
bool is_launch_order_binding() {
  static const bool kIsBinding = [] {
    const char* value = std::getenv("NCCL_LAUNCH_ORDER_IMPLICIT");
    return value != nullptr && std::string_view(value) == "1";
  }();
  return kIsBinding;
}

bool can_move(const Comm* comm) {
  return !is_stopped(*comm) && !machine().device(comm->device).broken_and_reports;
}

Clique::Link link_of(const Comm& comm, const Message& message) {
  return message.is_send ? std::pair(comm.rank, message.peer) : std::pair(message.peer, comm.rank);
}

// The messages of a group move in no particular order.
void require_disjoint(const std::vector<Message>& messages) {
  for (const Message& written : messages) {
    const auto overlaps = [&](const Message& other) {
      return &other != &written && other.data < written.data + written.bytes &&
             written.data < other.data + other.bytes;
    };
    if (!written.is_send && std::ranges::any_of(messages, overlaps)) {
      machine().fault("a receive overlaps another message of its group");
    }
  }
}

void post(Comm& comm, const std::shared_ptr<Launch>& launch) {
  Clique& clique = *comm.clique;
  launch->unfinished = launch->collectives.size() + launch->messages.size();
  if (!launch->collectives.empty()) clique.in_collective[comm.rank] = launch;
  require_disjoint(launch->messages);
  for (const Message& message : launch->messages) {
    auto& posted = message.is_send ? clique.sends : clique.receives;
    posted[link_of(comm, message)].push_back({launch, message});
  }
}

// Nothing is buffered: a message moves only while both its kernels run.
bool deliver(Clique& clique, Clique::Link link) {
  auto& sends = clique.sends[link];
  auto& receives = clique.receives[link];
  if (sends.empty() || receives.empty() || !can_move(clique.members[link.first]) ||
      !can_move(clique.members[link.second])) {
    return false;
  }
  const Message& sent = sends.front().message;
  const Message& received = receives.front().message;
  if (sent.bytes != received.bytes) {
    machine().fault(text("rank ", link.first, " sends ", sent.bytes, " bytes where rank ",
                         link.second, " receives ", received.bytes));
    return false;
  }
  std::memcpy(received.data, sent.data, sent.bytes);
  for (auto* posted : {&sends, &receives}) {
    --posted->front().launch->unfinished;
    posted->pop_front();
  }
  return true;
}

bool run_collective(Clique& clique) {
  if (clique.in_collective.size() < clique.members.size() ||
      !std::ranges::all_of(clique.members, can_move)) {
    return false;
  }
  const auto agreed = [](const cuda::NativeCall& call) {
    return std::tie(call.collective, call.count, call.type, call.op, call.root);
  };
  const std::vector<cuda::NativeCall>& first = clique.in_collective[0]->collectives;
  for (const auto& [rank, launch] : clique.in_collective) {
    if (!std::ranges::equal(launch->collectives, first, {}, agreed, agreed)) {
      machine().fault(text("ranks 0 and ", rank, " disagree on an NCCL collective"));
      return false;
    }
  }
  for (size_t index = 0; index < first.size(); ++index) {
    std::vector<cuda::NativeCall> calls;
    calls.reserve(clique.members.size());
    for (const auto& each : clique.in_collective) calls.push_back(each.second->collectives[index]);
    compute_collective(calls);
  }
  for (const auto& [rank, launch] : clique.in_collective) launch->unfinished = 0;
  clique.in_collective.clear();
  return true;
}

bool move_something(Comm& comm, const Launch& launch) {
  if (!launch.collectives.empty()) return run_collective(*comm.clique);
  const size_t count = launch.messages.size();
  for (size_t i = 0, first = machine().random(); i < count; ++i) {
    if (deliver(*comm.clique, link_of(comm, launch.messages[(first % count + i) % count])))
      return true;
  }
  return false;
}

}  // namespace

bool is_stopped(const Comm& comm) {
  return comm.ended || comm.is_revoked;
}

void enqueue_launch(Comm& comm, std::shared_ptr<Launch> launch) {
  cudaStream_t stream = launch->stream;
  Device& device = machine().device(comm.device);
  ++device.tally.nccl_launches;
  auto advance = [&comm, &device, launch = std::move(launch), turn = comm.enqueued++,
                  place = device.nccl_launches++, is_binding = is_launch_order_binding(),
                  began = false]() mutable {
    int& under_way = device.groups_under_way;
    // One communicator runs its launches in turn, even across streams.
    if (turn != comm.finished) return Progress::kBlocked;
    if (is_binding && place > device.nccl_launches_begun) return Progress::kBlocked;
    if (!std::exchange(began, true)) {
      ++device.nccl_launches_begun;
      ++under_way;
      post(comm, launch);
      return Progress::kMoved;
    }
    const bool is_freed = machine().policy.abort_frees_peers && comm.clique->was_aborted;
    if (launch->unfinished > 0 && !is_stopped(comm) && !is_freed) {
      return move_something(comm, *launch) ? Progress::kMoved : Progress::kBlocked;
    }
    --under_way;
    ++comm.finished;
    return Progress::kDone;
  };
  machine().enqueue(stream, "an NCCL kernel", std::move(advance));
}

}  // namespace bucketline::stand_in
