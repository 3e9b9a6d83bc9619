#include "machine.h"

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <thread>
#include <utility>

#include "base/clock.h"
#include "base/error.h"

namespace bucketline::stand_in {

// Never destroyed, since a background thread may still free memory while the process exits.
Machine& machine() {
  static auto* const instance = new Machine;
  return *instance;
}

int& Machine::current_index() {
  thread_local int index = 0;
  return index;
}

Machine::Lock Machine::enter(int index) {
  Lock entered = lock();
  if (device(index).holders_of_the_context == 0) return entered;
  await(entered, "the context's lock", [&] { return device(index).holders_of_the_context == 0; });
  return entered;
}

bool Machine::hold_context(Lock& lock) {
  ++current().holders_of_the_context;
  const bool has_drained = await_device(lock, "a kernel's first load");
  --current().holders_of_the_context;
  return has_drained;
}

bool Machine::fails() {
  Device& own = current();
  return own.tally.calls++ == own.failing_call;
}

void Machine::fault(const std::string& message) {
  if (first_fault_.empty()) first_fault_ = message;
}

cudaStream_t Machine::create_stream() {
  streams_.push_back(std::make_unique<CUstream_st>());
  streams_.back()->device = current_index();
  return streams_.back().get();
}

void Machine::destroy_stream(cudaStream_t stream) {
  if (!stream->queue.empty()) fault("a stream was destroyed with work on it");
  std::erase_if(streams_, [&](const auto& owned) { return owned.get() == stream; });
}

cudaStream_t Machine::resolve(cudaStream_t stream) {
  if (stream != nullptr && stream != cudaStreamPerThread) return stream;
  const auto thread = stream == nullptr ? std::thread::id() : std::this_thread::get_id();
  cudaStream_t& own = default_streams_[{current_index(), thread}];
  if (own == nullptr) own = create_stream();
  return own;
}

void Machine::enqueue(cudaStream_t stream, std::string name, std::function<Progress()> advance) {
  resolve(stream)->queue.push_back({std::move(name), std::move(advance), issued_++});
}

void Machine::enqueue_action(cudaStream_t stream, std::string name, std::function<void()> action) {
  if (resolve(stream)->device != current_index()) fault(name + " went to another device's stream");
  enqueue(stream, std::move(name), [run = std::move(action)] {
    run();
    return Progress::kDone;
  });
}

// The streams whose oldest work may move, in the order in which to try them.
std::vector<cudaStream_t> Machine::candidates() {
  std::vector<cudaStream_t> streams;
  for (const auto& stream : streams_) {
    if (!stream->queue.empty()) streams.push_back(stream.get());
  }
  // Threads create their streams in any order, and the same seed should give the same run.
  std::ranges::sort(streams, {}, [](cudaStream_t stream) {
    return std::pair(stream->device, stream->queue.front().issued);
  });
  std::set<std::pair<int, size_t>> busy_queues;
  std::erase_if(streams, [&](cudaStream_t stream) {
    if (policy.hardware_queues == SIZE_MAX) return false;
    return !busy_queues.emplace(stream->device, (stream->ordinal + 1) % policy.hardware_queues)
                .second;
  });
  std::ranges::shuffle(streams, random);
  const auto starved = std::ranges::find_if(streams, [&](cudaStream_t stream) {
    return policy.starved && stream->device == policy.starved->device &&
           stream->ordinal == policy.starved->ordinal;
  });
  if (starved != streams.end()) std::iter_swap(starved, streams.end() - 1);
  return streams;
}

bool Machine::step() {
  for (cudaStream_t stream : candidates()) {
    cudaStream_t& waiting = device(stream->device).stream_in_a_wait;
    if (waiting != nullptr && waiting != stream) continue;
    const Work& work = stream->queue.front();
    const Progress progress = work.advance();
    const bool stalls = policy.waits_stall_the_device && work.is_hidden_wait;
    waiting = stalls && progress == Progress::kBlocked ? stream : nullptr;
    if (progress == Progress::kDone) stream->queue.pop_front();
    if (progress != Progress::kBlocked) return true;
  }
  return false;
}

void Machine::run_until_blocked() {
  while (step()) {
  }
}

bool Machine::await(Lock& lock, const std::string& what, const std::function<bool()>& is_over) {
  double moved_at = now();
  while (!is_over()) {
    if (step()) {
      moved_at = now();
    } else if (now() > moved_at + seconds_to_deadlock) {
      fault(text("deadlock in ", what, ":", describe_pending()));
      return false;
    } else {
      lock.unlock();
      std::this_thread::sleep_for(std::chrono::microseconds(200));
      lock.lock();
    }
  }
  return true;
}

bool Machine::await_room(Lock& lock, cudaStream_t stream) {
  return await(lock, "a full queue",
               [this, own = resolve(stream)] { return own->queue.size() < policy.queue_depth; });
}

bool Machine::await_device(Lock& lock, const std::string& what, int index) {
  ++device(index).tally.blocking_calls;
  return await(lock, what, [this, index, before = issued_] {
    return std::ranges::none_of(streams_, [&](const auto& stream) {
      return stream->device == index && !stream->queue.empty() &&
             stream->queue.front().issued < before;
    });
  });
}

bool Machine::is_idle() const {
  return std::ranges::all_of(streams_, [](const auto& stream) { return stream->queue.empty(); });
}

std::string Machine::describe_pending() const {
  std::string pending;
  for (const auto& stream : streams_) {
    if (stream->queue.empty()) continue;
    pending += text("\n  device ", stream->device, ", stream ", stream->ordinal, " is at ",
                    stream->queue.front().name);
  }
  return pending;
}

void Machine::reset(const Policy& fresh) {
  if (!describe_pending().empty()) throw std::logic_error("still pending:" + describe_pending());
  devices_.clear();
  first_fault_.clear();
  policy = fresh;
  random.seed(fresh.seed);
}

void Machine::finish() {
  run_until_blocked();
  if (!first_fault_.empty()) throw std::logic_error(std::exchange(first_fault_, {}));
  if (!describe_pending().empty()) throw std::logic_error("deadlock:" + describe_pending());
}

}  // namespace bucketline::stand_in
