#include "transport/setup/mesh.h"

#include <linux/tcp.h>
#include <netinet/in.h>

#include <algorithm>
#include <cerrno>
#include <list>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "transport/shm/shm_channel.h"
#include "transport/tcp/tcp_channel.h"

namespace bucketline {
namespace {

// Callers that have not shown the secret yet. Beyond this many, and a LivenessProbe for each rank,
// the oldest is dropped. If that was a rank, it dials again.
constexpr size_t kMostCallers = 256;
constexpr int kMostAttempts = 100;
constexpr double kRedialDelay = 0.02;
// Probes keep an idle connection in the tables of firewalls and NATs. They give up on a silent peer
// after a quarter of an hour, as Linux does with data by default.
constexpr int kKeepaliveSeconds = 60;
constexpr int kKeepaliveProbes = 15;

void set_tcp_options(const Descriptor& socket) {
  const auto set = [&](int level, int option, int value) {
    setsockopt(socket.get(), level, option, &value, sizeof value);
  };
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, kKeepaliveSeconds);
  set(IPPROTO_TCP, TCP_KEEPINTVL, kKeepaliveSeconds);
  set(IPPROTO_TCP, TCP_KEEPCNT, kKeepaliveProbes);
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
}

struct Caller {
  Descriptor socket;
  HelloReader reader;
};

struct Dial {
  int peer = 0;
  uint32_t purpose = 0;
  int attempts = 0;
  double not_before = 0;
  bool greeted = false;
  Descriptor socket;
  Descriptor memory_file;
  HelloReader reader;
};

class Connector {
 public:
  Connector(const Endpoint& endpoint, const Roster& roster, size_t slot_bytes)
      : endpoint_(endpoint), roster_(roster), slot_bytes_(slot_bytes) {
    mesh_.control.resize(roster.members.size());
    mesh_.channels.resize(roster.channels());
    for (auto& by_peer : mesh_.channels) by_peer.resize(roster.members.size());
    for (int peer = 0; peer < roster.rank; ++peer) {
      for (int purpose = 0; purpose <= (roster.uses_shm(peer) ? 0 : roster.channels()); ++purpose) {
        dials_.emplace_back().peer = peer;
        dials_.back().purpose = static_cast<uint32_t>(purpose);
      }
    }
  }

  Mesh run(double timeout, const WaitCheck& check) && {
    double waited = 0;
    double last_tick = now();
    double next_check = now() + kCheckInterval;
    while (true) {
      dials_.remove_if([this](Dial& dial) { return advance(dial); });
      for (const Descriptor& listener : endpoint_.listeners()) accept_callers(listener);
      callers_.remove_if([this](Caller& caller) { return advance(caller); });
      if (missing_ranks().empty()) return std::move(mesh_);
      const double tick = now();
      waited += std::min(tick - std::exchange(last_tick, tick), kLongestTick);
      if (waited > timeout) give_up(timeout);
      if (now() > next_check) {
        if (check) check();
        next_check = now() + kCheckInterval;
      }
      sleep();
    }
  }

 private:
  Address address_of(int peer) const {
    const Member& member = roster_.members[peer];
    return roster_.uses_shm(peer) ? Address::local(member.local_name)
                                  : Address::tcp(member.ip, member.port);
  }

  int label(int rank) const { return roster_.labels.of(rank); }

  std::string describe(int peer) const {
    return text("rank ", label(peer), " on ", roster_.members[peer].hostname, " at ",
                address_of(peer).label());
  }

  const char* advice(int peer) const {
    return roster_.shares_host(peer) ? "; it is on this host, so it has stopped or left"
                                     : "; check the firewall and BUCKETLINE_SOCKET_IFNAME";
  }

  [[noreturn]] void cannot_reach(int peer, int code) const {
    throw Error({FailureKind::kPeer,
                 text("rank ", label(roster_.rank), " could not connect to ", describe(peer), ": ",
                      std::generic_category().message(code), advice(peer)),
                 {label(peer)}});
  }

  [[noreturn]] void give_up(double timeout) const {
    const std::vector<int> missing = missing_ranks();
    throw Error({FailureKind::kTimeout,
                 text("set-up timed out after ", timeout, " s: rank ", label(roster_.rank), " at ",
                      address_of(roster_.rank).label(), " has no connection with ",
                      list_ranks(roster_.labels.of(missing)), " (", describe(missing.front()), ")",
                      advice(missing.front())),
                 roster_.labels.of(missing)});
  }

  std::vector<int> missing_ranks() const {
    std::vector<int> missing;
    for (int peer = 0; peer < roster_.size(); ++peer) {
      const auto has_channel = [peer](const auto& by_peer) { return by_peer[peer] != nullptr; };
      const bool joined = mesh_.control[peer] && std::ranges::all_of(mesh_.channels, has_channel);
      if (peer != roster_.rank && !joined) missing.push_back(peer);
    }
    return missing;
  }

  size_t pair_bytes() const { return roster_.channels() * ShmChannel::shared_bytes(slot_bytes_); }

  bool greet(const Descriptor& socket, int peer, uint32_t purpose, const Descriptor& memory_file) {
    std::vector<int> descriptors;
    if (roster_.uses_shm(peer)) descriptors.push_back(mesh_.doorbell->get());
    if (memory_file) descriptors.push_back(memory_file.get());
    return send_hello(socket, {roster_.secret, static_cast<uint32_t>(roster_.rank), purpose},
                      descriptors);
  }

  // Over shared memory, `handed` is the peer's doorbell and then the pair's memory file.
  void adopt(int peer, uint32_t purpose, Descriptor socket, std::vector<Descriptor>& handed) {
    if (roster_.uses_shm(peer)) {
      if (handed.size() != 2) {
        errno = EMFILE;  // the kernel drops the descriptors for which a process has no room
        throw_system_error(text("take shared memory from rank ", label(peer)));
      }
      const auto doorbell = std::make_shared<Doorbell>(std::move(handed[0]));
      const auto memory = std::make_shared<Mapping>(handed[1], pair_bytes());
      for (size_t number = 0; number < mesh_.channels.size(); ++number) {
        mesh_.channels[number][peer] = std::make_unique<ShmChannel>(
            peer, roster_.rank < peer, memory, number * ShmChannel::shared_bytes(slot_bytes_),
            slot_bytes_, doorbell);
      }
    } else {
      set_tcp_options(socket);
    }
    if (purpose == 0) {
      mesh_.control[peer] = std::move(socket);
    } else {
      mesh_.channels[purpose - 1][peer] =
          std::make_unique<TcpChannel>(peer, std::move(socket), slot_bytes_, roster_.lossless,
                                       roster_.shares_host(peer) ? nullptr : mesh_.wire_bytes);
    }
  }

  bool redial(Dial& dial, int code) const {
    if (++dial.attempts == kMostAttempts) cannot_reach(dial.peer, code);
    dial = {dial.peer, dial.purpose, dial.attempts, now() + kRedialDelay, false, {}, {}, {}};
    return false;
  }

  // True once the connection stands.
  bool advance(Dial& dial) {
    if (now() < dial.not_before) return false;
    if (!dial.greeted) {
      // Calling connect() again tells how the first call has fared.
      const Address address = address_of(dial.peer);
      if (!dial.socket) dial.socket = open_socket(address.family());
      if (connect(dial.socket.get(), address.get(), address.length()) != 0 && errno != EISCONN) {
        if (errno == EINPROGRESS || errno == EALREADY || errno == EINTR) return false;
        // A peer that refuses may have died or given up, and `check` will soon tell which.
        if (errno == EAGAIN || errno == ECONNRESET || errno == ECONNREFUSED) {
          return redial(dial, errno);
        }
        cannot_reach(dial.peer, errno);
      }
      if (roster_.uses_shm(dial.peer)) dial.memory_file = create_memory_file(pair_bytes());
      dial.greeted = greet(dial.socket, dial.peer, dial.purpose, dial.memory_file);
      if (!dial.greeted) return redial(dial, errno);
    }
    const HelloReader::State state = dial.reader.read(dial.socket);
    if (state == HelloReader::State::kIncomplete) return false;
    if (state == HelloReader::State::kClosed) return redial(dial, ECONNRESET);
    const auto hello = parse(dial.reader);
    if (!hello || std::cmp_not_equal(hello->rank, dial.peer)) cannot_reach(dial.peer, EPROTO);
    dial.reader.descriptors().push_back(std::move(dial.memory_file));
    adopt(dial.peer, dial.purpose, std::move(dial.socket), dial.reader.descriptors());
    return true;
  }

  // True once the caller is admitted or turned away.
  bool advance(Caller& caller) {
    const HelloReader::State state = caller.reader.read(caller.socket);
    if (state != HelloReader::State::kComplete) return state == HelloReader::State::kClosed;
    const auto hello = parse(caller.reader);
    if (!hello) return true;
    const auto peer = static_cast<int>(hello->rank);
    const bool expected = peer > roster_.rank && (hello->purpose == 0 || !roster_.uses_shm(peer));
    if (expected && greet(caller.socket, peer, hello->purpose, {})) {
      adopt(peer, hello->purpose, std::move(caller.socket), caller.reader.descriptors());
    }
    return true;
  }

  std::optional<Hello> parse(const HelloReader& reader) const {
    return parse_hello(reader.bytes(), roster_.secret, roster_.size(), roster_.channels());
  }

  void accept_callers(const Descriptor& listener) {
    for (size_t accepted = 0; accepted < kMostCallers; ++accepted) {
      const int socket = accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
      if (socket >= 0) {
        Caller caller{{socket, ""}, {}};
        if (!advance(caller)) callers_.push_back(std::move(caller));
        if (callers_.size() > kMostCallers + roster_.members.size()) callers_.pop_front();
      } else if (errno != EMFILE && errno != ENFILE && errno != ENOMEM && errno != ENOBUFS) {
        return;
      } else if (callers_.empty()) {
        throw_system_error("accept a connection");
      } else {
        callers_.pop_front();
      }
    }
  }

  void sleep() const {
    std::vector<pollfd> watched;
    for (const Descriptor& listener : endpoint_.listeners()) {
      watched.push_back({listener.get(), POLLIN, 0});
    }
    for (const Caller& caller : callers_) watched.push_back({caller.socket.get(), POLLIN, 0});
    for (const Dial& dial : dials_) {
      watched.push_back(
          {dial.socket.get(), static_cast<short>(dial.greeted ? POLLIN : POLLOUT), 0});
    }
    poll(watched.data(), watched.size(), static_cast<int>(kRedialDelay * 1000));
  }

  const Endpoint& endpoint_;
  const Roster& roster_;
  size_t slot_bytes_;
  Mesh mesh_;
  std::list<Dial> dials_;
  std::list<Caller> callers_;
};

}  // namespace

Mesh connect_mesh(const Endpoint& endpoint, const Roster& roster, size_t slot_bytes, double timeout,
                  const WaitCheck& check) {
  return Connector(endpoint, roster, slot_bytes).run(timeout, check);
}

}  // namespace bucketline
