#include "cuda/nccl/connection.h"

#include <chrono>
#include <thread>
#include <utility>

#include "base/error.h"

namespace bucketline::cuda {
namespace {

using nccl::Result;

// A launch takes NCCL microseconds. A handshake takes as long as the slowest rank.
constexpr double kSpinSeconds = 0.002;
constexpr std::chrono::microseconds kNap(200);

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
    return api_.comm_init_rank_config(&comm_, static_cast<int>(offers.size()), id, rank, &config);
  });
}

void Connection::enqueue(std::span<const Message> group, cudaStream_t stream,
                         const WaitCheck& check) {
  run("send and receive", check, [&] {
    Result result = api_.group_start();
    if (!is_accepted(result)) return result;
    for (const auto& [is_send, peer, data, bytes, landing] : group) {
      result = is_send ? api_.send(data, bytes, nccl::Type::kUInt8, peer, comm_, stream)
                       : api_.recv(data, bytes, nccl::Type::kUInt8, peer, comm_, stream);
      if (!is_accepted(result)) break;
    }
    // A group left open would swallow this thread's later calls, torch's too.
    const Result ended = api_.group_end();
    return is_accepted(result) ? ended : result;
  });
}

void Connection::enqueue(const NativeCall& call, cudaStream_t stream, const WaitCheck& check) {
  run("start its collective", check, [&] {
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
  });
}

template <typename Calls>
void Connection::run(const char* action, const WaitCheck& check, Calls calls) {
  {
    const std::lock_guard lock(mutex_);
    if (ended_) throw Error("the lane was aborted");
    require_accepted(calls(), action);
  }
  const double start = now();
  double checked = start;
  while (!is_settled(action)) {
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

bool Connection::is_settled(const char* action) {
  const std::lock_guard lock(mutex_);
  if (ended_) throw Error("the lane was aborted");
  if (comm_ == nullptr) return true;
  Result state = Result::kSuccess;
  require_accepted(api_.comm_get_async_error(comm_, &state), action);
  require_accepted(state, action);
  return state == Result::kSuccess;
}

void Connection::check_health() {
  is_settled("finish a collective");
}

void Connection::require_accepted(Result result, const char* action) const {
  if (is_accepted(result)) return;
  const std::string detail = api_.get_last_error(nullptr);
  throw Error(text("NCCL could not ", action, ": ", api_.get_error_string(result),
                   detail.empty() ? "" : "; its last message: ", detail));
}

nccl::Comm* Connection::take() {
  const std::lock_guard lock(mutex_);
  ended_ = true;
  return std::exchange(comm_, nullptr);
}

void Connection::abort() {
  if (nccl::Comm* comm = take()) api_.comm_abort(comm);
}

// A send's kernel may end while its bytes still wait for the network, and an abort would drop them.
void Connection::finish(double deadline) {
  nccl::Comm* comm = take();
  if (comm == nullptr) return;
  Result state = api_.comm_finalize(comm);
  while (state == Result::kInProgress && now() < deadline) {
    std::this_thread::sleep_for(kNap);
    if (api_.comm_get_async_error(comm, &state) != Result::kSuccess) break;
  }
  if (state == Result::kSuccess) {
    api_.comm_destroy(comm);
  } else {
    api_.comm_abort(comm);
  }
}

}  // namespace bucketline::cuda
