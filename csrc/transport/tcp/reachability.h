// What the kernel knows of a connection whose other end says nothing.
#pragma once

#include "transport/descriptor.h"

namespace bucketline {

// Whether the peer's host has everything that was sent. It acknowledges for a stopped process too.
// That is always so within a host.
bool is_acknowledged(const Descriptor& socket);

// Whether the interface with the socket's own address is down, or has no carrier.
bool is_link_down(const Descriptor& socket);

// Whether a connection that ended with this errno was given up, rather than closed by the peer.
bool means_unreachable(int code);

}  // namespace bucketline
