#include "host/lane.h"

#include <utility>

#include "base/clock.h"
#include "host/tuning.h"
#include "schedule/halves.h"

namespace bucketline {

Lane::Lane(const Topology& topology, const Link& link,
           std::vector<std::unique_ptr<Channel>> channels, LaneStatus& status)
    : topology_(topology),
      shape_(Shape::of(topology)),
      link_(link),
      channels_(std::move(channels)),
      status_(status) {
  agreement_.request.collective = Collective::kBarrier;
}

Operation& Lane::pop() {
  Operation& operation = *queue_.front();
  queue_.pop_front();
  return operation;
}

const Lane::Decision& Lane::decide(const Request& request, size_t bytes, Decision& last) {
  if (last.program != nullptr && last.request == request && last.bytes == bytes) return last;
  Choice choice = choose(request.collective, request.algorithm, bytes, shape_, link_);
  if (request.compression != Compression::kNone) {
    choice = {.form = &compressing_form(request.algorithm, shape_),
              .block_bytes = link_.largest_block};
  }
  if (request.half != Half::kBoth) {
    choice = {.form = &halving_form(request, shape_), .block_bytes = link_.largest_block};
  }
  const std::tuple key{choice.form, request.collective, request.root, request.half};
  auto known = programs_.find(key);
  if (known == programs_.end()) {
    const Schedule schedule =
        half_of(make_schedule(*choice.form, request.collective, request.root, topology_),
                request.half, topology_.size());
    known = programs_.try_emplace(key, schedule, channels_).first;
  }
  last = {request, bytes, choice.form, &known->second,
          block_that_stays_cached(choice, request.collective, topology_)};
  return last;
}

void Lane::start(const Call& call, Decision& last) {
  const Decision& decision = decide(call.request, call.bytes(), last);
  if (shrinks(call.request.compression, call.dtype)) {
    compressed_.start(call, *decision.program, decision.block_bytes,
                      Averaging::of(call.request.op, *decision.form, shape_));
    executor_.start(*decision.program, compressed_, tag_);
  } else {
    plain_.start(call, *decision.program, decision.block_bytes);
    executor_.start(*decision.program, plain_, tag_);
  }
}

Progress Lane::advance_phases() {
  Operation& operation = *queue_.front();
  if (phase_ == Phase::kNotStarted) {
    if (operation.hold) operation.started_at = now();
    tag_ = operation.signature.tag(status_.finished());
    status_.start(operation.signature);
    // In the other collectives every rank hears from all, so a mismatch stops them all. Here a
    // barrier with the call's tag goes first, or some ranks would succeed.
    const bool agrees_first = is_rooted(operation.call.request.collective);
    phase_ = agrees_first ? Phase::kAgreeing : Phase::kRunning;
    start(agrees_first ? agreement_ : operation.call,
          agrees_first ? agreement_decision_ : last_decision_);
  }
  const Progress progress = executor_.advance();
  if (progress != Progress::kFinished) return progress;
  if (phase_ == Phase::kAgreeing) {
    phase_ = Phase::kRunning;
    start(operation.call, last_decision_);
    return Progress::kMoved;
  }
  if (operation.hold) operation.finished_at = now();
  phase_ = Phase::kNotStarted;
  status_.finish();
  return Progress::kFinished;
}

Progress Lane::advance() {
  if (queue_.empty() || phase_ == Phase::kHalted) return Progress::kNone;
  try {
    const Progress progress = advance_phases();
    if (progress == Progress::kMoved) status_.moved();
    return progress;
  } catch (const ChannelFault&) {
    phase_ = Phase::kHalted;
    throw;
  }
}

void Lane::arm(std::vector<pollfd>& descriptors) {
  if (phase_ != Phase::kAgreeing && phase_ != Phase::kRunning) return;
  for (Channel* channel : executor_.channels()) {
    if (channel->is_waiting()) status_.wait_on(channel->peer());
    channel->arm(descriptors);
  }
}

void Lane::disarm() {
  for (const auto& channel : channels_) {
    if (channel) channel->disarm();
  }
}

}  // namespace bucketline
