#include "schedule/staging.h"

#include <vector>

#include "schedule/halves.h"

namespace bucketline {

Schedule schedule_for(const Request& request, const Form& form, const Topology& topology,
                      std::optional<Stage> stage) {
  Schedule schedule = half_of(make_schedule(form, request.collective, request.root, topology),
                              request.half, topology.size());
  if (!stage) return schedule;
  std::erase_if(schedule.steps, [&](const Step& step) { return step.stage != stage; });
  for (Step& step : schedule.steps) {
    if (step.store == Buffer::kPartial) step.store = Buffer::kInput;
    for (Operand& operand : step.operands) {
      if (operand.buffer == Buffer::kPartial) operand.buffer = Buffer::kInput;
    }
  }
  return schedule;
}

}  // namespace bucketline
