#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/clock.h"
#include "base/error.h"
#include "call/signature.h"

namespace bucketline {

// How the GPU path reaches the control path that names the rank at fault. The host communicator
// implements it. Every method is thread-safe, and only meet() and audit() wait for other ranks.
class Supervisor {
 public:
  virtual ~Supervisor() = default;

  // Notes a call, so that the ranks can compare theirs later. Only a lane's first sends anything.
  virtual void record(int lane, const Signature& call) = 0;
  // Has them compare the calls so far. If those differ, there is a failure when it returns.
  virtual void audit() = 0;

  // A barrier, which unlike an exchange notices a rank that has made another call on the lane.
  virtual void meet(int lane, const WaitCheck& check) = 0;

  // The oldest unfinished call of a GPU lane is now `call`, or has finished. A lane that stays on
  // one call is what makes the control path look for dead, stopped and absent ranks. One thread at
  // a time may report on a lane.
  virtual void device_started(int lane, const Signature& call) = 0;
  virtual void device_finished(int lane) = 0;

  // A local symptom, such as an NCCL error, whose cause may lie elsewhere. A failure follows within
  // a second: that of the rank at fault if one is found, else one with this message.
  virtual void suspect(const std::string& symptom) = 0;

  virtual std::optional<Failure> failure() const = 0;
};

}  // namespace bucketline
