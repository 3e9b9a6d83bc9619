#include "stand_in.h"

#include "machine.h"

namespace bucketline::stand_in {

void reset(const Policy& policy) {
  const auto lock = machine().lock();
  machine().reset(policy);
}

void set_policy(const Policy& policy) {
  const auto lock = machine().lock();
  machine().policy = policy;
  machine().random.seed(policy.seed);
}

Tally tally(int device) {
  const auto lock = machine().lock();
  return machine().device(device).tally;
}

size_t live_objects() {
  const auto lock = machine().lock();
  return machine().live_objects;
}

void finish() {
  const auto lock = machine().lock();
  machine().finish();
}

void await_and_finish() {
  auto lock = machine().lock();
  machine().await(lock, "the end", [] { return machine().is_idle(); });
  machine().finish();
}

void fail_call(int device, size_t calls_from_now) {
  const auto lock = machine().lock();
  Device& target = machine().device(device);
  target.failing_call = target.tally.calls + calls_from_now;
}

void drop_event_wait(int device, size_t waits_from_now) {
  const auto lock = machine().lock();
  Device& target = machine().device(device);
  target.dropped_wait = target.tally.event_waits + waits_from_now;
}

void drop_value_operation(int device, size_t operations_from_now) {
  const auto lock = machine().lock();
  Device& target = machine().device(device);
  target.dropped_value_operation = target.tally.value_operations + operations_from_now;
}

bool misses_dropped_write(int device) {
  const auto lock = machine().lock();
  machine().run_until_blocked();
  const auto write = std::exchange(machine().device(device).dropped_write, nullptr);
  if (!write || machine().describe_pending().empty()) return false;
  write();
  return true;
}

void set_hardware(int device, const Hardware& hardware) {
  const auto lock = machine().lock();
  machine().device(device).hardware = hardware;
}

void break_network(int device, bool reports) {
  const auto lock = machine().lock();
  machine().device(device).broken_and_reports = reports;
}

void load_kernel_in_next_launch(int device) {
  const auto lock = machine().lock();
  machine().device(device).loads_in_next_launch = true;
}

void let_host_follow_streams(bool follows) {
  const auto lock = machine().lock();
  machine().host_follows_streams = follows;
  machine().seconds_to_deadlock = 200;  // a stream may wait for another process that is slow
}

void set_capturing(int device, bool capturing) {
  const auto lock = machine().lock();
  machine().device(device).capturing = capturing;
}

void limit_memory(int device, size_t free_bytes) {
  const auto lock = machine().lock();
  machine().device(device).free_bytes = free_bytes;
}

void set_versions(int nccl, int driver) {
  const auto lock = machine().lock();
  machine().nccl_version = nccl;
  machine().driver_version = driver;
}

}  // namespace bucketline::stand_in
