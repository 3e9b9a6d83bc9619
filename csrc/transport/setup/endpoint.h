#pragma once

#include <optional>
#include <string>
#include <vector>

#include "transport/descriptor.h"
#include "transport/setup/address.h"

namespace bucketline {

// The sockets on which a rank listens.
class Endpoint {
 public:
  Endpoint() = default;
  Endpoint(Endpoint&&) = default;

  // Returns a fresh name under which the ranks of this host can connect.
  std::string listen_locally();
  // Takes the first free port from `first` to `last`, and returns it, or nothing if all are taken.
  // With zeros, the kernel chooses the port.
  std::optional<int> listen_on(const std::string& numeric_host, int first = 0, int last = 0);

  const std::vector<Descriptor>& listeners() const { return listeners_; }
  void close() { listeners_.clear(); }

 private:
  // False if the address is taken.
  bool add_listener(const Address& address);

  std::vector<Descriptor> listeners_;
};

Descriptor open_socket(int family);

// Whether a rank that listens under this name can be handed shared memory.
bool is_on_this_host(const std::string& local_name);

// Whether this kernel and its sandbox allow anonymous shared memory.
bool can_share_memory();

}  // namespace bucketline
