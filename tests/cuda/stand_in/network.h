// The device's side of the stand-in for NCCL: what its kernels do once a stream reaches them.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "cuda/nccl/connection.h"
#include "machine.h"

namespace bucketline::stand_in {

// One kernel: a group of messages, or of NCCL's own collectives.
struct Launch {
  std::vector<cuda::Message> messages;
  std::vector<cuda::NativeCall> collectives;
  cudaStream_t stream = nullptr;
  size_t unfinished = 0;
};

// What the ranks of one communicator share.
struct Clique {
  using Link = std::pair<int, int>;  // from, to
  struct Posted {
    std::shared_ptr<Launch> launch;
    cuda::Message message;
  };

  std::vector<cuda::nccl::Comm*> members;
  std::map<Link, std::deque<Posted>> sends;
  std::map<Link, std::deque<Posted>> receives;
  std::map<int, std::shared_ptr<Launch>> in_collective;
  bool was_aborted = false;
};

// Whether its kernels quit.
bool is_stopped(const cuda::nccl::Comm& comm);

// Puts a launch on its stream.
void enqueue_launch(cuda::nccl::Comm& comm, std::shared_ptr<Launch> launch);

// Computes as NCCL does: in the data type, one rank at a time. There is one call for each rank.
void compute_collective(const std::vector<cuda::NativeCall>& calls);

}  // namespace bucketline::stand_in

struct bucketline::cuda::nccl::Comm {
  std::shared_ptr<stand_in::Clique> clique;
  int rank = 0;
  int device = 0;
  bool ended = false;
  bool is_revoked = false;
  bool is_in_a_call = false;

  // A call that returned "in progress" ends at a later poll, once this allows.
  std::function<bool()> try_to_settle;
  std::set<std::pair<bool, int>> handshakes;  // begun: whether to send, and the peer
  bool has_begun_collectives = false;

  uint64_t enqueued = 0;
  uint64_t finished = 0;
};
