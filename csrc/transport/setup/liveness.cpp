#include "transport/setup/liveness.h"

#include <cerrno>

#include "transport/setup/endpoint.h"

namespace bucketline {

bool LivenessProbe::is_dead() {
  if (is_connected_) {
    char byte = 0;
    const bool is_idle = recv(socket_.get(), &byte, 1, MSG_DONTWAIT) < 0 && errno == EAGAIN;
    if (is_idle) return false;
    is_connected_ = false;
    socket_ = {};
  }
  if (!is_dead_) dial();
  return is_dead_;
}

void LivenessProbe::dial() {
  if (!socket_) socket_ = open_socket(address_.family());
  // Calling connect() again tells how the first call has fared.
  const int code = connect(socket_.get(), address_.get(), address_.length()) == 0 ? 0 : errno;
  if (code == EINPROGRESS || code == EALREADY || code == EINTR) return;
  is_connected_ = code == 0 || code == EISCONN;
  is_dead_ = code == ECONNREFUSED && has_listened_;
  has_listened_ |= is_connected_ || code == ECONNRESET;
  if (!is_connected_) socket_ = {};
}

}  // namespace bucketline
