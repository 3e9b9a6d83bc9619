#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>

#include "base/clock.h"
#include "cuda/exchange.h"
#include "cuda/lane.h"
#include "cuda/settings.h"

namespace bucketline::cuda {

// Decides how the GPUs of a host reach each other, and connects lanes accordingly. All ranks decide
// alike, and a way that has failed is not tried again. For one thread at a time.
class Router {
 public:
  struct Report {
    std::optional<SlotKind> slots;  // none means NCCL
    bool nccl_serves;               // whether NCCL's own collectives can run
    std::string fallback_cause;     // why better ways were given up just now, if any were
  };
  using Listener = std::function<void(const Report&)>;

  Router(Settings settings, Listener listener)
      : settings_(std::move(settings)), listener_(std::move(listener)) {}

  // A collective, before each of a lane's calls. It does nothing once the lane has what the call
  // needs.
  void connect(Lane& lane, const Request& request, const Exchange& exchange,
               const WaitCheck& check);

  // A collective. It completes a sentence about the lane, or is empty if all ranks can open one.
  std::string obstacle_to_another_lane(const Exchange& exchange);

 private:
  void survey(const Exchange& exchange);
  void connect_neighbours(Lane& lane, const Exchange& exchange, const WaitCheck& check);
  std::string try_slots(SlotKind kind, Lane& lane, const Exchange& exchange,
                        const WaitCheck& check) const;
  bool nccl_serves() const { return lack_of_nccl_.empty(); }

  const Settings settings_;
  Listener listener_;
  std::set<const Lane*> routed_;
  bool has_surveyed_ = false;
  std::string lack_of_nccl_;  // why it cannot serve these ranks, if so
  std::optional<SlotKind> slots_;
};

}  // namespace bucketline::cuda
