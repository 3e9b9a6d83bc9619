#include "trial.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <bit>

#include "call/codec_format.h"
#include "seeded.h"

namespace bucketline::testing {
namespace {

std::vector<size_t> cut_into_tensors(size_t count, size_t tensors, Random& random) {
  std::vector<size_t> counts;
  for (; tensors > 1; --tensors) {
    counts.push_back(random() % (2 * count / tensors + 1));
    count -= counts.back();
  }
  counts.push_back(count);
  return counts;
}

std::byte* as_address(size_t offset) {
  return std::bit_cast<std::byte*>(offset);
}

}  // namespace

Call call_of(const Request& request, DType dtype, const SpanList& output) {
  Call call;
  call.request = request;
  call.dtype = dtype;
  call.output = output;
  return call;
}

std::string Trial::describe() const {
  return text(name(request.collective), " ", name(request.op), " of ", count, " ", name(dtype),
              " by ", name(request.algorithm), ", compression ", name(request.compression),
              ", root ", request.root, ", lane ", request.lane, ", seed ", seed);
}

TrialRun::TrialRun(const Trial& trial, const Rank& rank)
    : trial_(trial),
      rank_(rank),
      initial_(lay_out()),
      expected_(initial_),
      spoilt_(initial_.size(), std::byte{stand_in::kPoison}),
      device_(initial_.size()) {}

SpanList TrialRun::place(const std::vector<size_t>& counts, bool may_stride, Random& random) {
  const size_t unit = size_of(trial_.dtype);
  SpanList tensors;
  for (const size_t count : counts) {
    end_ += random() % 4 * unit;
    Span span = Span::contiguous(as_address(end_), count * unit);
    if (may_stride && rank_.has_strided_tensors && random() % 3 == 0) {
      // A transposed matrix with gaps, or for an odd count every second element.
      const int64_t rows = count % 2 == 0 ? 2 : 1;
      const std::array sizes = {rows, static_cast<int64_t>(count) / rows};
      span = Span::strided(as_address(end_), unit, sizes, std::array<int64_t, 2>{1, rows + 1});
    }
    end_ += span.extent();
    tensors.append(span);
  }
  return tensors;
}

Bytes TrialRun::lay_out() {
  const Collective collective = trial_.request.collective;
  Random own = seeded(trial_.seed * 64 + rank_.index + 1);
  Random common = seeded(trial_.seed * 64);
  // Under a codec with scales, the ranks must agree on where each tensor ends.
  Random& cuts = has_scales(trial_.request.compression) ? common : own;
  const bool mixes = trial_.layout == Layout::kMixed;
  const auto draw_counts = [&](size_t count) {
    if (trial_.layout == Layout::kLongList) return cut_into_tensors(count, 400, cuts);
    const bool is_list = trial_.layout == Layout::kList || (mixes && cuts() % 2 == 0);
    return cut_into_tensors(count, is_list ? 3 + cuts() % 4 : 1, cuts);
  };

  offsets_ = call_of(trial_.request, trial_.dtype);
  const std::vector<size_t> counts =
      draw_counts(trial_.count * (is_sharded(collective) ? rank_.size : 1));
  offsets_.output = place(counts, mixes, own);
  if (trial_.has_residual) offsets_.residual = place(counts, false, own);
  if (collective == Collective::kAllToAll) {
    offsets_.shards = place(counts, mixes, own);
  } else if (is_sharded(collective)) {
    const size_t bytes = trial_.count * size_of(trial_.dtype);
    const std::vector<Span>& whole = offsets_.output.spans();
    const bool in_place = mixes && whole.size() == 1 && whole[0].is_contiguous() && own() % 2 == 0;
    offsets_.shards =
        in_place ? SpanList(as_address(std::bit_cast<size_t>(whole[0].data) + rank_.index * bytes),
                            bytes)
                 : place(draw_counts(trial_.count), mixes, own);
    // Only the root has the whole of a gather or a scatter.
    if (is_rooted(collective) && rank_.index != trial_.request.root) offsets_.output = {};
    if (!offsets_.gathers()) std::swap(offsets_.output, offsets_.shards);
  }
  Bytes values = random_values(trial_.dtype, end_ / size_of(trial_.dtype) + 4, trial_.flavour, own);
  if (trial_.has_residual && shrinks(trial_.request.compression, trial_.dtype)) {
    vary_magnitudes(trial_.dtype, values, own);
  }
  return values;
}

Call TrialRun::call_in(std::byte* arena) const {
  Call call = call_of(offsets_.request, offsets_.dtype);
  for (const auto list : {&Call::output, &Call::shards, &Call::residual}) {
    for (Span span : (offsets_.*list).spans()) {
      span.data = arena + std::bit_cast<size_t>(span.data);
      (call.*list).append(span);
    }
  }
  return call;
}

namespace {

std::shared_ptr<Operation> second_half_of(const Operation& first) {
  auto second = std::make_shared<Operation>();
  second->call = call_of(first.call.request, first.call.dtype, first.call.output);
  second->call.request.half = Half::kAllGather;
  second->call.request.op = ReduceOp::kSum;
  second->stream = first.stream;
  return second;
}

}  // namespace

void TrialRun::run_on_host() {
  Operation operation;
  operation.call = call_in(expected_.data());
  Algorithm& algorithm = operation.call.request.algorithm;
  const bool is_encoded = shrinks(trial_.request.compression, trial_.dtype);
  const bool is_free =
      algorithm == Algorithm::kNccl || (algorithm == Algorithm::kAuto && !is_encoded);
  if (is_free && !rank_.over_tcp) algorithm = Algorithm::kDirect;
  if (is_free && rank_.over_tcp && Shape::of(rank_.host.topology()).has_levels()) {
    algorithm = Algorithm::kHierarchical;
  }
  rank_.host.run(operation, {});
  if (trial_.request.half == Half::kReduceScatter) rank_.host.run(*second_half_of(operation), {});
}

void TrialRun::submit(cudaStream_t stream) {
  device_.upload(initial_, stream);
  operation_ = std::make_shared<Operation>();
  operation_->call = call_in(device_.data());
  operation_->stream = stream;
  rank_.gpu.submit(operation_, {});
  if (trial_.request.half != Half::kReduceScatter) return;
  operation_ = second_half_of(*operation_);
  rank_.gpu.submit(operation_, {});
}

void TrialRun::collect(cudaStream_t stream) {
  rank_.gpu.wait(*operation_, stream, {});
  device_.download(fetched_, stream);
  device_.upload(spoilt_, stream);
}

void TrialRun::compare() const {
  check_same(trial_.dtype, fetched_, expected_,
             text("rank ", rank_.index, " of ", rank_.size, ", ", trial_.describe()));
}

void run_trials(const Rank& rank, const std::vector<Trial>& trials,
                const stand_in::Policy& policy) {
  std::list<TrialRun> runs;
  for (const Trial& trial : trials) runs.emplace_back(trial, rank).run_on_host();
  rank.together([&] { stand_in::set_policy(policy); });
  for (TrialRun& run : runs) run.submit(rank.stream);
  for (TrialRun& run : runs) run.collect(rank.other_stream);
  rank.finish();
  for (const TrialRun& run : runs) run.compare();
}

stand_in::Tally spent_on(const Rank& rank, const Trial& trial) {
  TrialRun run(trial, rank);
  run.run_on_host();
  const stand_in::Tally before = stand_in::tally(rank.index);
  run.submit(rank.stream);
  run.collect(rank.stream);
  REQUIRE_MESSAGE(!rank.gpu.is_completed(run.operation()), "the device is held");
  rank.finish();
  REQUIRE_MESSAGE(rank.gpu.is_completed(run.operation()), "the device has run");
  run.compare();
  stand_in::Tally spent = stand_in::tally(rank.index);
  for (const auto field : {&stand_in::Tally::blocking_calls, &stand_in::Tally::allocations,
                           &stand_in::Tally::launches, &stand_in::Tally::native_collectives}) {
    spent.*field -= before.*field;
  }
  rank.together([] {});
  return spent;
}

}  // namespace bucketline::testing
