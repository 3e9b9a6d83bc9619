// One collective, run on the host and on the device with the same data, and compared.
#pragma once

#include <list>
#include <optional>
#include <string>
#include <vector>

#include "call/call.h"
#include "gpu_job.h"
#include "values.h"

namespace bucketline::testing {

enum class Layout : uint8_t {
  kContiguous,
  kList,  // of contiguous tensors
  kLongList,
  kMixed,  // anything: each rank draws its own lists, strides and overlap of input and output
};

// The same on all ranks.
struct Trial {
  Request request;  // a first half is followed by its second
  DType dtype = DType::kFloat32;
  size_t count = 0;  // elements; of one share, in a sharded collective
  Layout layout = Layout::kContiguous;
  Flavour flavour = Flavour::kRough;
  bool has_residual = false;
  unsigned seed = 0;

  std::string describe() const;
};

Call call_of(const Request& request, DType dtype, const SpanList& output = {});

// All of a trial's tensors lie in one arena, with gaps between them. Comparing whole arenas also
// shows that nothing else was touched.
class TrialRun {
 public:
  // Allocates, and so waits for the device.
  TrialRun(const Trial& trial, const Rank& rank);

  void run_on_host();
  // The inputs reach the device on `stream` just before the call, so until then it holds poison.
  void submit(cudaStream_t stream);
  // Has `stream` wait for the call, fetch the results, and spoil the device's copy.
  void collect(cudaStream_t stream);
  // Once the device has run.
  void compare() const;

  const Operation& operation() const { return *operation_; }
  // Whether the GPU's path has given up its claim on the memory.
  bool is_let_go() const { return operation_.use_count() == 1; }

 private:
  Bytes lay_out();
  SpanList place(const std::vector<size_t>& counts, bool may_stride, Random& random);
  Call call_in(std::byte* arena) const;

  Trial trial_;
  const Rank& rank_;
  size_t end_ = 0;
  Call offsets_;  // as if the arena began at address 0
  Bytes initial_;
  Bytes expected_;
  Bytes fetched_;
  Bytes spoilt_;
  DeviceBytes device_;
  std::shared_ptr<Operation> operation_ = std::make_shared<Operation>();
};

// Submits all, and lets the devices run under `policy` only then. Throws if a result differs.
void run_trials(const Rank& rank, const std::vector<Trial>& trials, const stand_in::Policy& policy);

// Runs one on a held device. The tally's calls that block, allocations, launches and collectives
// are those of this trial alone.
stand_in::Tally spent_on(const Rank& rank, const Trial& trial);

}  // namespace bucketline::testing
