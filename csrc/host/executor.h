#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "host/payload.h"
#include "host/program.h"

namespace bucketline {

enum class Progress : uint8_t { kNone, kMoved, kFinished };

// Runs one program. All its steps are under way at once, each with a cursor into its share.
class Executor {
 public:
  void start(const Program& program, Payload& payload, uint64_t tag,
             std::optional<Packing> packing);

  // Takes each step as far as it can go without waiting, up to a tile. Throws ChannelFault.
  Progress advance();

  const std::vector<Channel*>& channels() const { return program_->channels; }

 private:
  bool try_block(const Action& action, size_t index);

  const Program* program_ = nullptr;
  Payload* payload_ = nullptr;
  uint64_t tag_ = 0;
  std::optional<Packing> packing_;
  size_t blocks_ = 0;  // in a share
  size_t first_unfinished_ = 0;
  std::vector<size_t> done_;  // blocks, by step
  std::vector<const std::byte*> inputs_;
};

}  // namespace bucketline
