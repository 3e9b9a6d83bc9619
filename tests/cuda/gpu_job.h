// Runs a job whose ranks are threads, each with a host communicator and a stand-in GPU.
#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "cuda/communicator.h"
#include "host/communicator.h"
#include "stand_in.h"

namespace bucketline::testing {

// An all-gather between threads, which ends with an exception once a rank has failed its test.
class Meeting {
 public:
  explicit Meeting(int ranks) : offers_(ranks) {}

  std::vector<std::string> exchange(int rank, const std::string& offer);
  void cancel();

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::string> offers_;
  std::vector<std::string> outcome_;
  size_t arrived_ = 0;
  size_t round_ = 0;
  bool cancelled_ = false;
};

struct GpuJob {
  int ranks = 2;
  int lanes = 1;
  int hosts = 1;  // ranks are dealt to them in turn
  double timeout = 60;
  // Slots of 512 bytes, so that a few kilobytes make many tiles, and a fusion buffer of 16 KiB.
  // Else the product's own settings.
  bool tiny_tiles = true;
  // Takes the place of the host communicator as every rank's supervisor.
  Supervisor* supervisor = nullptr;
  // For each rank, the lowest on its host. Takes the place of `hosts`.
  std::vector<int> placement{};
  cuda::TransportChoice transport = cuda::TransportChoice::kAuto;
  cuda::SlotKind first_slots = cuda::SlotKind::kDevice;
  std::map<int, stand_in::Hardware> hardware{};  // of the ranks whose own is unusual
  std::vector<int> ranks_without_nccl{};
  bool has_nccl_hosts = false;  // each rank its own
  double seconds_for_patterns = 30;
  bool orders_launches = true;
  bool over_tcp = false;

  GpuJob by_peers(cuda::SlotKind slots = cuda::SlotKind::kDevice) const {
    GpuJob job = *this;
    job.transport = cuda::TransportChoice::kPeer;
    job.first_slots = slots;
    return job;
  }
};

struct Rank {
  int index;
  int size;
  Communicator& host;
  cuda::Communicator& gpu;
  // The first two streams of the device. Each lane then adds its own, and that of its kernels.
  cudaStream_t stream;
  cudaStream_t other_stream;
  Meeting& meeting;
  Meeting& introductions;             // carries the lanes' set-up
  const cuda::Router::Report& route;  // the latest
  bool has_strided_tensors;
  bool over_tcp;
  const std::vector<std::string>& warnings;

  static constexpr int kOwnStreams = 2;
  static constexpr int kLaneStream = kOwnStreams;
  static constexpr int kKernelStream = kLaneStream + 1;

  // Rank 0 runs `action` while all the others wait.
  void together(const std::function<void()>& action) const;
  void finish() const { together(over_tcp ? stand_in::await_and_finish : stand_in::finish); }
};

// Devices start out held; see stand_in::Policy. Throws if anything of theirs is left at the end.
void run_gpu_ranks(const GpuJob& job, const std::function<void(const Rank&)>& body);

// The same over NCCL, and then over the peer transport: an even number of ranks with device slots,
// and an odd one with host slots.
void on_each_transport(const GpuJob& job, const std::function<void(const Rank&)>& body);

}  // namespace bucketline::testing
