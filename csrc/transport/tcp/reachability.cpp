#include "transport/tcp/reachability.h"

#include <ifaddrs.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>

namespace bucketline {
namespace {

sockaddr_storage own_address_of(const Descriptor& socket) {
  sockaddr_storage address{};
  socklen_t length = sizeof address;
  getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &length);
  return address;
}

bool have_same_ip(const sockaddr* one, const sockaddr* other) {
  if (one == nullptr || one->sa_family != other->sa_family) return false;
  if (one->sa_family == AF_INET) {
    return reinterpret_cast<const sockaddr_in*>(one)->sin_addr.s_addr ==
           reinterpret_cast<const sockaddr_in*>(other)->sin_addr.s_addr;
  }
  return one->sa_family == AF_INET6 &&
         std::memcmp(&reinterpret_cast<const sockaddr_in6*>(one)->sin6_addr,
                     &reinterpret_cast<const sockaddr_in6*>(other)->sin6_addr,
                     sizeof(in6_addr)) == 0;
}

}  // namespace

bool is_acknowledged(const Descriptor& socket) {
  int bytes = 0;
  return own_address_of(socket).ss_family == AF_UNIX ||
         ioctl(socket.get(), SIOCOUTQ, &bytes) != 0 || bytes == 0;
}

bool is_link_down(const Descriptor& socket) {
  const sockaddr_storage own = own_address_of(socket);
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) return false;
  const ifaddrs* found = all;
  while (found != nullptr &&
         !have_same_ip(found->ifa_addr, reinterpret_cast<const sockaddr*>(&own))) {
    found = found->ifa_next;
  }
  const bool is_down = found != nullptr && (found->ifa_flags & IFF_RUNNING) == 0;
  freeifaddrs(all);
  return is_down;
}

bool means_unreachable(int code) {
  return code == ETIMEDOUT || code == EHOSTUNREACH || code == ENETUNREACH || code == EHOSTDOWN;
}

}  // namespace bucketline
