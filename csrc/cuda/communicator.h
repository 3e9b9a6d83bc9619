#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "call/path.h"
#include "call/supervisor.h"
#include "cuda/driver.h"
#include "cuda/lanes.h"
#include "cuda/router.h"
#include "cuda/settings.h"
#include "cuda/supervision/watchdog.h"

namespace bucketline::cuda {

// Collectives on one GPU's memory. All ranks must submit their calls in one order, across all
// lanes: they can deadlock otherwise. After a failure all methods but close() throw it.
class Communicator final : public Path {
 public:
  using Warn = std::function<void(const std::string&)>;

  // The supervisor and the proxy must outlive it. The three functions are called when a lane
  // connects.
  Communicator(const Settings& settings, const nccl::Api& api, Supervisor& supervisor, Proxy& proxy,
               Exchange exchange, Router::Listener listener, Warn warn);
  ~Communicator() override;

  void reduce_in_place(size_t fuses_below) override;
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
  void check_arguments(Operation& operation) const;
  bool is_staged(const Call& call) const;
  Exchange exchange_on(int lane, const WaitCheck& check);
  int open_lane(int index, const WaitCheck& check);
  bool stays_in_place(const Call& call) const;
  void audit();
  void require_healthy();
  template <typename Work>
  auto supervised(Work work);

  const Settings settings_;
  const nccl::Api api_;
  Supervisor& supervisor_;
  Proxy& proxy_;
  Exchange exchange_;
  Warn warn_;
  const DeviceSwitch device_;
  Router router_;
  Lanes lanes_;
  Watchdog watchdog_;

  std::mutex submitting_;  // puts the launches of all threads in one order
  std::vector<bool> is_left_out_;
  std::optional<size_t> fuses_below_;
  std::atomic<bool> closed_{false};
  std::atomic<bool> cut_short_{false};
  std::atomic<bool> failure_thrown_{false};
};

}  // namespace bucketline::cuda
