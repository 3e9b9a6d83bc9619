#include "cuda/lane.h"

#include <utility>

namespace bucketline::cuda {
namespace {

// The first lane keeps NCCL's own tuning. The others exist to overlap with it, and each of their
// thread blocks costs buffers for every peer and a multiprocessor that training could use.
constexpr int kBlocksOfLaterLanes = 16;

}  // namespace

Lane::Lane(int index, const Settings& settings, const nccl::Api& api, Supervisor& supervisor)
    : index_(index),
      settings_(settings),
      connection_(api),
      executor_(settings, connection_, stream_.get(), kernel_stream_.get()),
      backlog_(supervisor, index) {}

void Lane::connect_nccl(const Exchange& exchange, const WaitCheck& check) {
  const int most_blocks = index_ == 0 ? nccl::Config::kDefault : kBlocksOfLaterLanes;
  connection_.connect(settings_.topology.rank, most_blocks, exchange, check);
  has_nccl_ = true;
}

void Lane::set_peers(std::shared_ptr<peer::Transport> peers) {
  const std::lock_guard lock(peers_mutex_);
  if (aborted_) throw Error("the lane was aborted");
  peers_.swap(peers);  // so that the old one is freed outside the lock
}

std::shared_ptr<peer::Transport> Lane::peers() const {
  const std::lock_guard lock(peers_mutex_);
  return peers_;
}

void Lane::follow(const Operation& operation) {
  inputs_ready_.record(as_stream(operation.stream));
  inputs_ready_.hold(stream_.get());
}

void Lane::enqueue(const Operation& operation, bool in_place, const WaitCheck& check) {
  follow(operation);
  executor_.enqueue(operation.call, in_place, peers().get(), check);
  backlog_.seal(stream_.get());
}

void Lane::enqueue_staged(const Operation& operation, Proxy& proxy, const WaitCheck& check) {
  if (!stager_)
    stager_ = std::make_unique<Stager>(settings_, index_, proxy, executor_, stream_.get());
  follow(operation);
  stager_->enqueue(operation, peers().get(), check);
  backlog_.seal(stream_.get());
}

void Lane::poll() {
  connection_.check_health();
  backlog_.update();
}

void Lane::abort() {
  {
    const std::lock_guard lock(peers_mutex_);
    aborted_ = true;
  }
  connection_.abort();
  if (const auto transport = peers()) {
    transport->stop();
    cudaSetDevice(settings_.device);
    await_streams();
  }
}

void Lane::synchronize() {
  await_streams();
  backlog_.abandon();
}

// An error here means that the context is lost, and then nothing runs any more either.
void Lane::await_streams() {
  cudaStreamSynchronize(stream_.get());
  cudaStreamSynchronize(kernel_stream_.get());
}

}  // namespace bucketline::cuda
