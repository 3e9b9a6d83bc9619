#include "cuda/peer/handover.h"

#include <poll.h>
#include <sys/random.h>
#include <sys/socket.h>

#include <cerrno>
#include <utility>

#include "base/error.h"

namespace bucketline::cuda::peer {

Handover::Handover() {
  endpoint_.listen_locally().copy(address_.name.data(), address_.name.size() - 1);
  if (getrandom(address_.secret.data(), address_.secret.size(), 0) < 0) {
    throw_system_error("draw a secret");
  }
}

void Handover::send(int own_rank, const Descriptor& file, const Address& to) {
  const auto target = bucketline::Address::local(to.name.data());
  Descriptor socket = open_socket(AF_UNIX);
  const Hello hello{.secret = to.secret, .rank = static_cast<uint32_t>(own_rank)};
  if (connect(socket.get(), target.get(), target.length()) != 0 ||
      !send_hello(socket, hello, std::array{file.get()})) {
    throw_system_error("hand shared memory to a rank of this host");
  }
  lent_.push_back(std::move(socket));
}

std::map<int, Descriptor> Handover::receive(int world_size) {
  std::map<int, Descriptor> files;
  while (true) {
    const int accepted = accept4(endpoint_.listeners()[0].get(), nullptr, nullptr, SOCK_CLOEXEC);
    if (accepted < 0 && errno == EAGAIN) break;
    Descriptor socket(accepted, "accept shared memory");
    HelloReader reader;
    if (reader.read(socket) != HelloReader::State::kComplete) continue;
    const auto hello = parse_hello(reader.bytes(), address_.secret, world_size, 0);
    if (!hello || reader.descriptors().empty()) continue;
    files[static_cast<int>(hello->rank)] = std::move(reader.descriptors().front());
    borrowed_.push_back(std::move(socket));
  }
  endpoint_.close();
  return files;
}

void Handover::give_back() {
  endpoint_.close();
  borrowed_.clear();
}

void Handover::await_return() const {
  for (const Descriptor& socket : lent_) {
    pollfd hang_up{.fd = socket.get(), .events = POLLIN, .revents = 0};
    while (poll(&hang_up, 1, -1) < 0 && errno == EINTR) {
    }
  }
}

}  // namespace bucketline::cuda::peer
