#pragma once

#include <utility>

#include "transport/descriptor.h"
#include "transport/setup/address.h"

namespace bucketline {

// Notices the death of a rank during set-up. A store cannot tell a dead rank from a slow or stopped
// one, but the kernel closes only a dead rank's sockets. So the probe keeps an idle connection to
// that rank's Endpoint, which need not accept it, and dials again whenever the connection ends.
class LivenessProbe {
 public:
  // A Unix socket must have been seen to listen. A TCP address counts once the probe has reached
  // it, since a firewall refuses a connection just as a dead rank's host does.
  explicit LivenessProbe(Address address)
      : address_(std::move(address)), has_listened_(address_.family() == AF_UNIX) {
    dial();
  }

  // Never waits.
  bool is_dead();

 private:
  void dial();

  Address address_;
  Descriptor socket_;
  bool has_listened_;
  bool is_connected_ = false;
  bool is_dead_ = false;
};

}  // namespace bucketline
