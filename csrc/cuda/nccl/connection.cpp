#include "cuda/nccl/connection.h"

#include <chrono>
#include <limits>
#include <thread>
#include <utility>

#include "base/error.h"

namespace bucketline::cuda {
namespace {

using nccl::Result;

// A launch takes NCCL microseconds. A handshake takes as long as the slowest rank.
constexpr double kSpinSeconds = 0.002;
constexpr std::chrono::microseconds kNap(200);
constexpr double kSecondsUntilStuck = 0.1;

bool is_accepted(Result result) {
  return result == Result::kSuccess || result == Result::kInProgress;
}

}  // namespace

void Connection::connect(int rank, int most_blocks, const Exchange& exchange,
                         const WaitCheck& check) {
  nccl::UniqueId id{};
  if (rank == 0) require_accepted(api_.get_unique_id(&id), "start a communicator");
  const std::vector<std::string> offers = exchange(rank == 0 ? to_hex(id) : "");
  id = from_hex<nccl::UniqueId>(offers.at(0));

  nccl::Config config{.blocking = 0, .most_blocks = most_blocks};
  run("connect the ranks", check, [&] {
    nccl::Comm* comm = nullptr;
    const Result result =
        api_.comm_init_rank_config(&comm, static_cast<int>(offers.size()), id, rank, &config);
    comm_ = comm;
    return result;
  });
}

void Connection::enqueue(std::span<const Message> group, cudaStream_t stream,
                         const WaitCheck& check) {
  run_group("send and receive", group, stream, check);
}

void Connection::enqueue(std::span<const NativeCall> group, cudaStream_t stream,
                         const WaitCheck& check) {
  run_group("start its collective", group, stream, check);
}

Result Connection::add(const Message& message, cudaStream_t stream) const {
  const auto& [is_send, peer, data, bytes, landing] = message;
  return is_send ? api_.send(data, bytes, nccl::Type::kUInt8, peer, comm_, stream)
                 : api_.recv(data, bytes, nccl::Type::kUInt8, peer, comm_, stream);
}

Result Connection::add(const NativeCall& call, cudaStream_t stream) const {
  const auto& [collective, input, output, count, type, op, root] = call;
  switch (collective) {
    case Collective::kBroadcast:
      return api_.broadcast(input, output, count, type, root, comm_, stream);
    case Collective::kReduce:
      return api_.reduce(input, output, count, type, op, root, comm_, stream);
    case Collective::kReduceScatter:
      return api_.reduce_scatter(input, output, count, type, op, comm_, stream);
    case Collective::kAllGather:
      return api_.all_gather(input, output, count, type, comm_, stream);
    default:
      return api_.all_reduce(input, output, count, type, op, comm_, stream);
  }
}

template <typename Item>
void Connection::run_group(const char* action, std::span<const Item> group, cudaStream_t stream,
                           const WaitCheck& check) {
  run(action, check, [&] {
    Result result = api_.group_start();
    if (!is_accepted(result)) return result;
    for (const Item& item : group) {
      if (is_accepted(result) && !ended_) result = add(item, stream);
    }
    // A group left open would swallow this thread's later calls, torch's too.
    const Result ended = api_.group_end();
    return is_accepted(result) ? ended : result;
  });
}

template <typename Calls>
void Connection::run(const char* action, const WaitCheck& check, Calls calls) {
  {
    const std::lock_guard lock(calling_);
    if (ended_) throw Error("the lane was aborted");
    require_accepted(calls(), action);
  }
  const double start = now();
  double checked = start;
  const auto has_settled = [&] {
    const std::lock_guard lock(calling_);
    return is_settled(action);
  };
  while (!has_settled()) {
    const double time = now();
    if (check && time - checked > kCheckInterval) {
      check();
      checked = time;
    }
    if (time - start < kSpinSeconds) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(kNap);
    }
  }
}

bool Connection::is_settled(const char* action) const {
  if (ended_) throw Error("the lane was aborted");
  if (comm_ == nullptr) return true;
  Result state = Result::kSuccess;
  require_accepted(api_.comm_get_async_error(comm_, &state), action);
  require_accepted(state, action);
  return state == Result::kSuccess;
}

void Connection::check_health() {
  if (const std::unique_lock lock(calling_, std::try_to_lock); lock)
    is_settled("finish a collective");
}

void Connection::require_accepted(Result result, const char* action) const {
  if (is_accepted(result)) return;
  const std::string detail = api_.get_last_error(nullptr);
  throw Error(text("NCCL could not ", action, ": ", api_.get_error_string(result),
                   detail.empty() ? "" : "; its last message: ", detail));
}

Result Connection::await(nccl::Comm* comm, Result state, double deadline) const {
  while (state == Result::kInProgress && now() < deadline) {
    std::this_thread::sleep_for(kNap);
    if (api_.comm_get_async_error(comm, &state) != Result::kSuccess) break;
  }
  return state;
}

// An abort frees the communicator, so a thread that is stuck in a call on it has to come out first.
// Revoking makes the kernels quit, and frees nothing. Without that, only the abort can end the
// hang.
void Connection::abort() {
  ended_ = true;
  std::unique_lock lock(calling_, std::defer_lock);
  for (const double stuck = now() + kSecondsUntilStuck; !lock.try_lock() && now() < stuck;) {
    std::this_thread::sleep_for(kNap);
  }
  if (!lock && comm_ == nullptr) {
    lock.lock();
  } else if (!lock && api_.comm_revoke != nullptr) {
    const Result state = api_.comm_revoke(comm_, 0);
    lock.lock();
    await(comm_, state, std::numeric_limits<double>::infinity());
  }
  nccl::Comm* comm = comm_.exchange(nullptr);
  if (lock) lock.unlock();
  if (comm != nullptr) api_.comm_abort(comm);
}

// A send's kernel may end while its bytes still wait for the network, and an abort would drop them.
void Connection::finish(double deadline) {
  std::unique_lock lock(calling_);
  ended_ = true;
  nccl::Comm* comm = comm_.exchange(nullptr);
  lock.unlock();
  if (comm == nullptr) return;
  if (await(comm, api_.comm_finalize(comm), deadline) == Result::kSuccess) {
    api_.comm_destroy(comm);
  } else {
    api_.comm_abort(comm);
  }
}

}  // namespace bucketline::cuda
