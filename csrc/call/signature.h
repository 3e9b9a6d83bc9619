#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "base/dtype.h"
#include "base/error.h"
#include "call/request.h"

namespace bucketline {

constexpr uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15U;
  return hash ^ (hash >> 32U);
}

// What all ranks must agree on for one collective, or what one rank posts in a transfer.
struct Signature {
  Collective collective = Collective::kBarrier;
  DType dtype = DType::kUInt8;
  ReduceOp op = ReduceOp::kSum;
  Algorithm algorithm = Algorithm::kAuto;
  Compression compression = Compression::kNone;
  // Not a bool and a Half, since any byte may arrive from the wire.
  uint8_t on_gpu : 4 = 0;
  uint8_t half : 4 = 0;
  uint16_t root = 0;
  // Elements. Of a share in a gather or a scatter, none in an all-to-all, and otherwise of the
  // larger side.
  uint64_t count = 0;
  uint64_t cuts =
      0;  // a hash of the tensors' sizes if the result depends on them; a transfer's tag

  bool operator==(const Signature&) const = default;

  // Travels with every message of the collective that is number `sequence` on its lane.
  uint64_t tag(uint64_t sequence) const;
  // False for bytes from the wire that name no collective, dtype or option.
  bool is_valid() const;
  std::string describe() const;
};

// Blames the ranks that differ from the largest party, or every rank where no party is largest.
Failure explain_mismatch(const std::map<int, Signature>& calls, const std::string& lane,
                         uint64_t sequence);

}  // namespace bucketline
