// The host's side of the stand-in for NCCL. Every communicator is non-blocking: a call's work
// reaches its stream only at a later poll, and a link's first use waits for the peer's host.
#include <algorithm>
#include <cstring>
#include <list>

#include "base/error.h"
#include "cuda/nccl/api.h"
#include "network.h"

namespace bucketline::cuda::nccl {
namespace {

using stand_in::Clique;
using stand_in::is_stopped;
using stand_in::Launch;
using stand_in::machine;

constexpr auto kCudaError = static_cast<Result>(1);
constexpr auto kSystemError = static_cast<Result>(2);
constexpr auto kInvalidUsage = static_cast<Result>(5);
constexpr int kFirstWithRevoke = 22807;
constexpr auto kRemoteError = static_cast<Result>(6);

// Kept for good, so that a use after the end is noticed.
struct Registry {
  std::list<Comm> comms;
  std::vector<std::shared_ptr<Clique>> cliques;
};

Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

struct OpenGroup {
  Comm* comm = nullptr;
  Launch launch;
  bool failed = false;
};
thread_local std::optional<OpenGroup> open_group;

Result misuse(const char* message) {
  machine().fault(message);
  return kInvalidUsage;
}

bool is_ready(const Comm* comm) {
  if (comm == nullptr || comm->ended)
    misuse("a communicator was used after its end");
  else if (comm->try_to_settle)
    misuse("a communicator was used while a call was in progress");
  else
    return true;
  return false;
}

Result get_unique_id(UniqueId* id) {
  const auto lock = machine().lock();
  if (machine().fails()) return kSystemError;
  // Every kind of byte, to try the way that ids travel.
  for (size_t i = 0; i < id->bytes.size(); ++i) id->bytes[i] = static_cast<char>(2 * i);
  const size_t number = registry().cliques.size();
  std::memcpy(id->bytes.data(), &number, sizeof number);
  registry().cliques.push_back(std::make_shared<Clique>());
  return Result::kSuccess;
}

Result comm_init_rank_config(Comm** handle, int size, UniqueId id, int rank, Config* config) {
  const auto lock = machine().lock();
  if (machine().fails()) return kSystemError;
  size_t number = 0;
  std::memcpy(&number, id.bytes.data(), sizeof number);
  if (number >= registry().cliques.size() || id.bytes.back() != static_cast<char>(254)) {
    return misuse("an id was garbled on its way");
  }
  if (config->blocking != 0) return misuse("a blocking communicator cannot be aborted safely");
  if (!machine().current().take_memory(stand_in::kCommunicatorBytes)) return kCudaError;
  Comm& comm = registry().comms.emplace_back();
  comm.clique = registry().cliques[number];
  comm.rank = rank;
  comm.device = stand_in::Machine::current_index();
  comm.clique->members.resize(size);
  comm.clique->members[rank] = *handle = &comm;
  comm.try_to_settle = [&comm] { return std::ranges::count(comm.clique->members, nullptr) == 0; };
  ++machine().current().tally.communicators;
  ++machine().live_objects;
  return Result::kInProgress;
}

Result comm_get_async_error(Comm* comm, Result* state) {
  const auto lock = machine().lock();
  if (comm->ended) return misuse("a communicator was polled after its end");
  if (comm->try_to_settle && comm->try_to_settle()) comm->try_to_settle = nullptr;
  *state = comm->try_to_settle ? Result::kInProgress : Result::kSuccess;
  if (machine().device(comm->device).broken_and_reports.value_or(false)) *state = kRemoteError;
  return Result::kSuccess;
}

bool have_shaken_hands(const Comm& comm, const Launch& launch) {
  const std::vector<Comm*>& members = comm.clique->members;
  if (!launch.collectives.empty())
    return std::ranges::all_of(members, &Comm::has_begun_collectives);
  return std::ranges::all_of(launch.messages, [&](const Message& message) {
    return members.at(message.peer)->handshakes.contains({!message.is_send, comm.rank});
  });
}

Result begin_launch(Comm& comm, const Launch& launch) {
  comm.has_begun_collectives |= !launch.collectives.empty();
  for (const Message& message : launch.messages) {
    comm.handshakes.emplace(message.is_send, message.peer);
  }
  comm.try_to_settle = [&comm, launch, polls = comm.enqueued % 2]() mutable {
    if (std::exchange(polls, 0) > 0 || !have_shaken_hands(comm, launch)) return false;
    stand_in::enqueue_launch(comm, std::make_shared<Launch>(launch));
    return true;
  };
  return Result::kInProgress;
}

Result group_start() {
  const auto lock = machine().lock();
  if (open_group) return misuse("a group was left open");
  open_group.emplace();
  return Result::kSuccess;
}

Result group_end() {
  auto lock = machine().enter();
  if (!open_group) return misuse("no group is open");
  const OpenGroup group = *open_group;
  open_group.reset();
  if (group.failed || machine().fails()) return kSystemError;
  if (group.comm == nullptr) return Result::kSuccess;
  if (std::exchange(machine().current().loads_in_next_launch, false)) {
    group.comm->is_in_a_call = true;
    machine().hold_context(lock);
    group.comm->is_in_a_call = false;
  }
  return is_stopped(*group.comm) ? kInvalidUsage : begin_launch(*group.comm, group.launch);
}

Result add_message(const Message& message, Type type, Comm* comm, cudaStream_t stream) {
  const auto lock = machine().lock();
  if (!is_ready(comm)) return kInvalidUsage;
  if (!open_group || type != Type::kUInt8) return misuse("only groups of bytes are modelled");
  if (message.bytes == 0) return misuse("an empty message was not skipped");
  open_group->failed = machine().fails();
  if (open_group->failed) return kSystemError;
  open_group->comm = comm;
  open_group->launch.stream = stream;
  open_group->launch.messages.push_back(message);
  return Result::kSuccess;
}

Result start_collective(Collective collective, const void* input, void* output, size_t count,
                        Type type, Op op, int root, Comm* comm, cudaStream_t stream) {
  const auto lock = machine().lock();
  if (!is_ready(comm)) return kInvalidUsage;
  if (!open_group) return misuse("only groups are modelled");
  open_group->failed = machine().fails();
  if (open_group->failed) return kSystemError;
  if (op > Op::kMin) return misuse("ncclAvg and custom ops turn off the sums inside the switch");
  ++machine().current().tally.native_collectives;
  const NativeCall call{collective,
                        static_cast<const std::byte*>(input),
                        static_cast<std::byte*>(output),
                        count,
                        type,
                        op,
                        root};
  open_group->comm = comm;
  open_group->launch.stream = stream;
  open_group->launch.collectives.push_back(call);
  return Result::kSuccess;
}

Result comm_finalize(Comm* comm) {
  const auto lock = machine().lock();
  if (!is_ready(comm)) return kInvalidUsage;
  comm->try_to_settle = [comm] { return comm->finished == comm->enqueued; };
  return Result::kInProgress;
}

Result comm_revoke(Comm* comm, int flags) {
  const auto lock = machine().lock();
  if (flags != 0 || comm->ended) return misuse("a communicator was revoked wrongly");
  comm->is_revoked = comm->clique->was_aborted = true;
  comm->try_to_settle = [comm] { return comm->finished == comm->enqueued; };
  return Result::kInProgress;
}

// The real one frees device memory, and so waits for every kernel of every communicator.
Result end(Comm* comm, bool aborts) {
  auto lock = machine().lock();
  if (std::exchange(comm->ended, true)) return misuse("a communicator was ended twice");
  if (comm->is_in_a_call && machine().nccl_version >= kFirstWithRevoke) {
    misuse("a communicator was freed under a thread that is in a call on it");
  }
  comm->try_to_settle = nullptr;
  comm->clique->was_aborted |= aborts;
  machine().await_device(lock, "the end of a communicator", comm->device);
  if (!aborts && machine().policy.destroy_waits_for_peers) {
    machine().await(lock, "ncclCommDestroy",
                    [&] { return std::ranges::all_of(comm->clique->members, &Comm::ended); });
  }
  --machine().live_objects;
  return Result::kSuccess;
}

Result comm_destroy(Comm* comm) {
  if (const auto lock = machine().lock(); !is_ready(comm) || comm->finished != comm->enqueued) {
    return misuse("a communicator was destroyed with work on it");
  }
  return end(comm, false);
}

}  // namespace

Api load(const std::string& /*packaged_path*/) {
  using enum Collective;
  const auto loading = machine().lock();
  if (machine().nccl_version == 0) throw Error("could not load NCCL: there is none");
  return {
      .get_version =
          [](int* version) {
            const auto lock = machine().lock();
            *version = machine().nccl_version;
            return Result::kSuccess;
          },
      .get_error_string =
          [](Result result) {
            return result == kInvalidUsage ? "invalid usage" : "injected NCCL error";
          },
      .get_last_error = [](Comm*) { return ""; },
      .get_unique_id = get_unique_id,
      .comm_init_rank_config = comm_init_rank_config,
      .comm_get_async_error = comm_get_async_error,
      .comm_finalize = comm_finalize,
      .comm_destroy = comm_destroy,
      .comm_abort = [](Comm* comm) { return end(comm, true); },
      .comm_revoke = machine().nccl_version >= kFirstWithRevoke ? comm_revoke : nullptr,
      .group_start = group_start,
      .group_end = group_end,
      .send =
          [](const void* data, size_t count, Type type, int peer, auto... where) {
            auto* bytes = static_cast<std::byte*>(const_cast<void*>(data));
            return add_message({true, peer, bytes, count}, type, where...);
          },
      .recv =
          [](void* data, size_t count, Type type, int peer, auto... where) {
            return add_message({false, peer, static_cast<std::byte*>(data), count}, type, where...);
          },
      .all_reduce =
          [](const void* in, void* out, size_t count, Type type, Op op, auto... where) {
            return start_collective(kAllReduce, in, out, count, type, op, 0, where...);
          },
      .broadcast =
          [](const void* in, void* out, size_t count, Type type, auto... root_and_where) {
            return start_collective(kBroadcast, in, out, count, type, Op::kSum, root_and_where...);
          },
      .reduce = [](auto... arguments) { return start_collective(kReduce, arguments...); },
      .reduce_scatter =
          [](const void* in, void* out, size_t count, Type type, Op op, auto... where) {
            return start_collective(kReduceScatter, in, out, count, type, op, 0, where...);
          },
      .all_gather =
          [](const void* in, void* out, size_t count, Type type, auto... where) {
            return start_collective(kAllGather, in, out, count, type, Op::kSum, 0, where...);
          },
  };
}

}  // namespace bucketline::cuda::nccl
