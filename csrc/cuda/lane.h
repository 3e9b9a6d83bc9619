#pragma once

#include <memory>
#include <mutex>

#include "call/operation.h"
#include "call/supervisor.h"
#include "cuda/execution/executor.h"
#include "cuda/nccl/connection.h"
#include "cuda/peer/patterns.h"
#include "cuda/peer/transport.h"
#include "cuda/runtime.h"
#include "cuda/settings.h"
#include "cuda/staging/stager.h"
#include "cuda/supervision/backlog.h"

namespace bucketline::cuda {

// An ordered queue of calls, with streams of its own, and an NCCL communicator or a peer transport
// or both.
class Lane {
 public:
  Lane(int index, const Settings& settings, const nccl::Api& api, Supervisor& supervisor);

  // These are for one thread at a time. A call is opened on the backlog before it is enqueued.
  void connect_nccl(const Exchange& exchange, const WaitCheck& check);
  bool has_nccl() const { return has_nccl_; }
  // The lane holds a transport from before its test, so that an abort reaches it there too.
  void set_peers(std::shared_ptr<peer::Transport> peers);
  peer::Workspace workspace() const { return {executor_.memory(), stream_.get()}; }
  void enqueue(const Operation& operation, bool in_place, const WaitCheck& check);
  // The first such call pins the slots.
  void enqueue_staged(const Operation& operation, Proxy& proxy, const WaitCheck& check);

  // Null if the lane has none.
  std::shared_ptr<peer::Transport> peers() const;

  // Updates the backlog, and throws what CUDA or NCCL has to report.
  void poll();
  // Makes NCCL's kernels quit, before any call to CUDA. With a peer transport it then blocks until
  // the streams are empty, so another thread has to end their waits meanwhile.
  void abort();
  // Blocks until the device is done with the lane, even after a call that broke off, and fails
  // the operations that are left.
  void synchronize();

  Backlog& backlog() { return backlog_; }
  Connection& connection() { return connection_; }

 private:
  void follow(const Operation& operation);
  void await_streams();

  int index_;
  const Settings settings_;
  bool has_nccl_ = false;
  Stream stream_ = make_urgent_stream();
  Stream kernel_stream_ = make_urgent_stream();
  Event inputs_ready_;
  Connection connection_;
  mutable std::mutex peers_mutex_;
  std::shared_ptr<peer::Transport> peers_;
  bool aborted_ = false;
  Executor executor_;
  std::unique_ptr<Stager> stager_;
  Backlog backlog_;
};

}  // namespace bucketline::cuda
