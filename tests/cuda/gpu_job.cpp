#include "gpu_job.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <exception>

#include "threads_as_ranks.h"

namespace bucketline::testing {
namespace {

// Not an Error, so that no test takes it for one of the product's.
struct Cancelled : std::exception {};

cuda::Settings settings_for(const GpuJob& job, const Topology& topology) {
  cuda::Settings settings{topology.rank, topology,      job.lanes,
                          job.timeout,   job.transport, job.first_slots};
  settings.seconds_for_patterns = job.seconds_for_patterns;
  settings.orders_launches = job.orders_launches;
  settings.over_tcp = job.over_tcp && settings.spans_hosts();
  if (std::ranges::count(job.ranks_without_nccl, topology.rank) != 0)
    settings.lack_of_nccl = "NCCL is missing";
  if (job.has_nccl_hosts) settings.nccl_host = text(topology.rank);
  if (job.tiny_tiles) {
    settings.scratch_bytes = size_t{64} << 10U;
    settings.fusion_bytes = size_t{16} << 10U;
    // Within a host, a slot must hold a cell of float64, and the buffer one for each chunk.
    if (Shape::of(topology).has_levels()) {
      settings.scratch_bytes *= 2;
      settings.fusion_bytes *= 2;
    }
    // A staged piece must hold a cell of float32 and its residual for each chunk.
    settings.staging_slot_bytes = job.over_tcp ? size_t{32} << 10U : settings.fusion_bytes / 4;
    if (job.over_tcp) settings.fusion_bytes = 4 * settings.staging_slot_bytes;
    settings.arena_bytes = settings.scratch_bytes;
    // `direct` changes its form at a few hundred bytes.
    settings.link = {.latency = 1000, .per_byte = 1, .smallest_block = 512, .largest_block = 512};
  }
  return settings;
}

}  // namespace

std::vector<std::string> Meeting::exchange(int rank, const std::string& offer) {
  std::unique_lock lock(mutex_);
  offers_[rank] = offer;
  const size_t round = round_;
  if (++arrived_ == offers_.size()) {
    outcome_ = offers_;
    arrived_ = 0;
    ++round_;
    changed_.notify_all();
  }
  changed_.wait(lock, [&] { return round_ != round || cancelled_; });
  if (round_ == round) throw Cancelled();
  return outcome_;
}

void Meeting::cancel() {
  const std::lock_guard lock(mutex_);
  cancelled_ = true;
  changed_.notify_all();
}

void Rank::together(const std::function<void()>& action) const {
  meeting.exchange(index, {});
  if (index == 0) action();
  meeting.exchange(index, {});
}

void run_gpu_ranks(const GpuJob& job, const std::function<void(const Rank&)>& body) {
  stand_in::reset({.held = true});
  for (const auto& [device, hardware] : job.hardware) stand_in::set_hardware(device, hardware);
  std::vector<int> hosts(job.ranks);
  for (int rank = 0; rank < job.ranks; ++rank) hosts[rank] = rank % job.hosts;
  if (!job.placement.empty()) hosts = job.placement;
  // Fusing them is most of the stand-in's work, and is the same over either transport.
  const bool has_strided_tensors =
      (job.transport != cuda::TransportChoice::kPeer && !job.over_tcp) || job.ranks == 2;
  Meeting meeting(job.ranks);
  Meeting introductions(job.ranks);
  std::once_flag failed;
  std::exception_ptr first_error;
  const auto fail = [&] {
    std::call_once(failed, [&] { first_error = std::current_exception(); });
    meeting.cancel();
    introductions.cancel();
  };
  run_ranks({hosts, job.lanes, job.timeout}, [&](Communicator& host, int rank) {
    cuda::use_device(rank);
    const cuda::Stream stream = cuda::make_urgent_stream();
    const cuda::Stream other_stream = cuda::make_urgent_stream();
    cuda::Router::Report route{};
    std::vector<std::string> warnings;
    cuda::Communicator gpu(
        settings_for(job, {rank, hosts}), cuda::nccl::load({}),
        job.supervisor != nullptr ? *job.supervisor : host, host,
        [&](const std::string& offer) { return introductions.exchange(rank, offer); },
        [&](const cuda::Router::Report& report) { route = report; },
        [&](const std::string& warning) { warnings.push_back(warning); });
    try {
      body({rank, job.ranks, host, gpu, stream.get(), other_stream.get(), meeting, introductions,
            route, has_strided_tensors, job.over_tcp, warnings});
      gpu.close(false, {});
    } catch (...) {
      fail();
      host.abort("failed its test");
      gpu.close(true, {});
    }
    // A rank that has left will not come to introduce a lane.
    introductions.cancel();
    cudaStreamSynchronize(stream.get());
    cudaStreamSynchronize(other_stream.get());
  });
  if (first_error) std::rethrow_exception(first_error);
  stand_in::finish();
  REQUIRE_MESSAGE(stand_in::live_objects() == 0,
                  "a stream, an event, memory or a communicator leaked");
}

void on_each_transport(const GpuJob& job, const std::function<void(const Rank&)>& body) {
  run_gpu_ranks(job, body);
  if (job.ranks == 1) return;
  const auto slots = job.ranks % 2 == 0 ? cuda::SlotKind::kDevice : cuda::SlotKind::kHost;
  run_gpu_ranks(job.by_peers(slots), [&](const Rank& rank) {
    body(rank);
    REQUIRE_MESSAGE(rank.route.slots == slots, rank.route.fallback_cause);
  });
}

}  // namespace bucketline::testing
