#include "schedule/model.h"

#include <algorithm>
#include <utility>

#include "schedule/halves.h"
#include "schedule/personalized.h"

namespace bucketline {
namespace {

double predict(const Traffic& traffic, double bytes, double block, const Link& link) {
  const double per_byte = link.per_byte * (traffic.between_neighbours ? 1 : link.crossing);
  const double carried = traffic.volume * bytes;
  const double messages = std::max(traffic.messages, carried / block);
  const double filling = traffic.relays * std::min(block, bytes);
  return traffic.hops * link.latency + messages * link.per_message +
         (carried + filling) * per_byte + traffic.summed * bytes * link.per_byte_summed;
}

// The stages overlap, but on a fast link the same cores do the work of both, so their times add up.
double predict(const LevelTraffic& traffic, double bytes, double block, const Shape& shape,
               const Link& link) {
  Link within = link;
  within.latency = link.local.latency;
  within.per_message = link.local.per_message;
  within.per_byte = link.local.per_byte;
  within.crossing = 1;
  // The volume already counts every rank of a host. What remains is that flows collide.
  Link between = link;
  between.crossing = shape.hosts > 2 ? std::max(1.0, link.crossing / shape.most) : 1;
  return predict(traffic.within, bytes, block, within) +
         predict(traffic.between, bytes, block, between);
}

Choice fastest(Collective collective, Algorithm algorithm, size_t bytes, const Shape& shape,
               const Link& link) {
  Choice best;
  for (const Form& form : forms()) {
    if (algorithm != Algorithm::kAuto && algorithm != form.algorithm) continue;
    const bool in_levels = form.levels != nullptr && shape.has_levels();
    // Without levels it would only be another algorithm under a second name.
    if (algorithm == Algorithm::kAuto && form.levels != nullptr && !in_levels) continue;
    LevelTraffic traffic =
        in_levels
            ? form.levels(scheduled_as(collective), shape)
            : LevelTraffic{{}, form.traffic(scheduled_as(collective), std::max(shape.ranks, 2))};
    if (best.form != nullptr && traffic.between.hops * link.latency >= best.seconds) continue;
    if (!reduces(collective)) traffic.within.summed = traffic.between.summed = 0;
    for (size_t block = link.largest_block; block >= link.smallest_block; block /= 2) {
      const auto [size, piece] = std::pair<double, double>(bytes, block);
      const double seconds = in_levels ? predict(traffic, size, piece, shape, link)
                                       : predict(traffic.between, size, piece, link);
      if (best.form == nullptr || seconds < best.seconds) {
        best = {.form = &form, .block_bytes = block, .seconds = seconds};
      }
    }
  }
  return best;
}

}  // namespace

Choice choose(const Request& request, size_t bytes, const Shape& shape, const Link& link) {
  const auto only = [&](const Form& form) { return Choice{&form, link.largest_block}; };
  if (is_personalized(request.collective)) return only(personalized_form());
  if (request.half != Half::kBoth) return only(halving_form(request, shape));
  if (request.compression != Compression::kNone) {
    return only(compressing_form(request.algorithm, shape));
  }
  // A lone GPU rank has no NCCL to leave the call to.
  const bool is_free = request.algorithm == Algorithm::kNccl;
  return fastest(request.collective, is_free ? Algorithm::kAuto : request.algorithm, bytes, shape,
                 link);
}

}  // namespace bucketline
