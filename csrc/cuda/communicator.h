#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "call/path.h"
#include "call/supervisor.h"
#include "cuda/lanes.h"
#include "cuda/router.h"
#include "cuda/settings.h"
#include "cuda/supervision/watchdog.h"

namespace bucketline::cuda {

// Collectives on one GPU's memory. All ranks must submit their calls in one order, across all
// lanes: they can deadlock otherwise. Methods that involve a stream leave the communicator's device
// current. After a failure all but close() throw it.
class Communicator final : public Path {
 public:
  // The supervisor must outlive it. `exchange` and `listener` are called when a lane connects.
  Communicator(const Settings& settings, const nccl::Api& api, Supervisor& supervisor,
               Exchange exchange, Router::Listener listener = {});
  ~Communicator() override;

  void submit(std::shared_ptr<Operation> operation, const WaitCheck& check) override;
  void wait(const Operation& operation, StreamHandle stream, const WaitCheck& check) override;
  bool is_completed(const Operation& operation) override;
  // As of the watchdog's last look.
  bool is_busy() const override;
  void catch_up(const WaitCheck& check) override;

  // Also throws a failure that spoiled a call, if no other method has. It closes either way.
  void close(bool abort, const WaitCheck& check) override;
  void await_release() override;

 private:
  void check_arguments(const Operation& operation) const;
  Exchange exchange_on(int lane, const WaitCheck& check);
  int open_lane(int index, const WaitCheck& check);
  bool fits_on_all_ranks(int index, const WaitCheck& check);
  void audit();
  void require_healthy();
  template <typename Work>
  auto supervised(Work work);

  const Settings settings_;
  const nccl::Api api_;
  Supervisor& supervisor_;
  Exchange exchange_;
  Router router_;
  Lanes lanes_;
  Watchdog watchdog_;

  std::mutex submitting_;  // puts the launches of all threads in one order
  std::vector<bool> did_not_fit_;
  std::atomic<bool> closed_{false};
  std::atomic<bool> cut_short_{false};
  std::atomic<bool> failure_thrown_{false};
};

}  // namespace bucketline::cuda
