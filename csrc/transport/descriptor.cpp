#include "transport/descriptor.h"

#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <set>

#include "base/error.h"

namespace bucketline {
namespace {

std::atomic<uint32_t> generation{0};

struct Registry {
  std::mutex mutex;
  std::set<int> open;
};

Registry& registry() {
  // Never freed, since a fork may come while the process exits.
  static Registry* const instance = [] {
    auto* created = new Registry;
    pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); },
                   [] {
                     for (const int number : registry().open) close(number);
                     registry().open.clear();
                     ++generation;
                     registry().mutex.unlock();
                   });
    return created;
  }();
  return *instance;
}

}  // namespace

uint32_t fork_generation() {
  return generation.load(std::memory_order_relaxed);
}

Descriptor::Descriptor(int result, const std::string& action)
    : number_(result), generation_(fork_generation()) {
  if (result < 0) throw_system_error(action);
  const std::lock_guard lock(registry().mutex);
  registry().open.insert(number_);
}

Descriptor::~Descriptor() {
  if (get() < 0) return;
  const std::lock_guard lock(registry().mutex);
  registry().open.erase(number_);
  close(number_);
}

Doorbell::Doorbell() : descriptor_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an eventfd") {}

void Doorbell::ring() const {
  eventfd_write(get(), 1);
}

void Doorbell::silence() const {
  eventfd_t rings = 0;
  eventfd_read(get(), &rings);
}

}  // namespace bucketline
