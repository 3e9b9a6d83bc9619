#include "transport/setup/endpoint.h"

#include <netinet/in.h>
#include <unistd.h>

#include <cerrno>
#include <random>

#include "base/error.h"
#include "transport/shm/mapping.h"

namespace bucketline {

Descriptor open_socket(int family) {
  return {socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "open a socket"};
}

bool Endpoint::add_listener(const Address& address) {
  Descriptor listener = open_socket(address.family());
  // The connections of an earlier group may still have the port.
  const int on = 1;
  setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (bind(listener.get(), address.get(), address.length()) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    if (errno == EADDRINUSE) return false;
    throw_system_error("listen on " + address.label());
  }
  listeners_.push_back(std::move(listener));
  return true;
}

std::string Endpoint::listen_locally() {
  std::random_device random;
  while (true) {
    std::string name = text("bucketline-", std::hex, random(), random(), random(), random());
    if (add_listener(Address::local(name))) return name;
  }
}

std::optional<int> Endpoint::listen_on(const std::string& numeric_host, int first, int last) {
  for (int port = first; !add_listener(Address::tcp(numeric_host, port)); ++port) {
    if (port >= last) return std::nullopt;
  }
  // Both families keep the port in the same place.
  sockaddr_in6 bound{};
  socklen_t length = sizeof bound;
  if (getsockname(listeners_.back().get(), reinterpret_cast<sockaddr*>(&bound), &length) != 0) {
    throw_system_error("read the listening port");
  }
  return ntohs(bound.sin6_port);
}

bool is_on_this_host(const std::string& local_name) {
  const Address address = Address::local(local_name);
  const Descriptor probe = open_socket(AF_UNIX);
  // A full queue also shows that the listener is here.
  return connect(probe.get(), address.get(), address.length()) == 0 || errno == EAGAIN;
}

bool can_share_memory() {
  // Outside the try block: running out of descriptors is no reason to fall back to TCP.
  open_socket(AF_UNIX);
  try {
    const Mapping mapping(create_memory_file(1), 1);
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace bucketline
