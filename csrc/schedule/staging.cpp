#include "schedule/staging.h"

#include <vector>

namespace bucketline {

Schedule stage_of(Schedule schedule, Stage stage) {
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
