#include "schedule/schedule.h"

#include <bit>

namespace bucketline {
namespace {

int terms_of(const Step& step) {
  int terms = 0;
  for (const Operand& operand : step.operands) terms += operand.terms;
  return terms;
}

double headroom(int terms) {
  return std::bit_ceil(static_cast<unsigned>(terms));
}

}  // namespace

Host Role::host() const {
  Host host;
  for (size_t next = 0; !host.has(rank); ++next) host = {host.first + host.ranks, hosts[next]};
  return host;
}

double scale_of(const Operand& operand, const Step& step) {
  return headroom(operand.terms) / headroom(terms_of(step));
}

bool finishes_sum(const Step& step, int world_size) {
  return step.operands.size() > 1 && terms_of(step) == world_size;
}

double divisor_of(const Step& step, int world_size) {
  return finishes_sum(step, world_size) ? world_size / headroom(world_size) : 1;
}

}  // namespace bucketline
