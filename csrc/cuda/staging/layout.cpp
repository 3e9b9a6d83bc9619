#include "cuda/staging/layout.h"

#include <algorithm>

#include "base/error.h"
#include "call/cell_map.h"
#include "call/codec_format.h"

namespace bucketline::cuda {
namespace {

// Shares of a call that is not sharded start on multiples of this; see cut_into_shares().
constexpr size_t kShareAlignment = 64;

// In these three, each stretch is a whole share, and has no place yet.
Piece::Stretches equal_shares(const Call& call, int chunks) {
  const bool in_cells = shrinks(call.request.compression, call.dtype);
  const size_t unit = in_cells ? kCellElements * size_of(call.dtype) : 1;
  const Shares shares = in_cells ? CellMap(call).shares(chunks)
                                 : cut_into_shares(call.request.collective, call.bytes(), chunks);
  Piece::Stretches stretches;
  for (int chunk = 0; chunk < chunks; ++chunk) {
    stretches.push_back({.start = shares.start(chunk, 0) * unit,
                         .bytes = shares.length(chunk, 0, shares.each) * unit,
                         .room = shares.each * unit});
  }
  return stretches;
}

Piece::Stretches shares_of_sizes(const std::vector<size_t>& sizes, DType dtype) {
  Piece::Stretches stretches;
  size_t start = 0;
  for (const size_t elements : sizes) {
    const size_t bytes = elements * size_of(dtype);
    stretches.push_back({.start = start, .bytes = bytes, .room = bytes});
    start += bytes;
  }
  return stretches;
}

Piece whole_shares(const Call& call, int chunks, int rank) {
  const Collective collective = call.request.collective;
  Piece whole;
  if (is_personalized(collective)) {
    whole.input = shares_of_sizes(call.input_sizes, call.dtype);
    whole.output = shares_of_sizes(call.output_sizes, call.dtype);
    return whole;
  }
  whole.input = whole.output = equal_shares(call, chunks);
  if (is_sharded(collective)) {
    Piece::Stretches own(chunks);
    own[rank] = whole.input.front();
    (call.gathers() ? whole.input : whole.output) = own;
  }
  if (call.residual.bytes() != 0 && shrinks(call.request.compression, call.dtype)) {
    whole.residual = whole.input;
  }
  return whole;
}

// It must be the same on all ranks, so it leaves room for residuals that this one may lack.
size_t widest_stretch(const Call& call, size_t chunks, size_t slot_bytes) {
  const Collective collective = call.request.collective;
  const bool in_cells = shrinks(call.request.compression, call.dtype);
  const size_t alignment = in_cells ? kCellElements * size_of(call.dtype) : kShareAlignment;
  size_t stretches = is_sharded(collective) ? chunks + 1 : chunks;
  if (in_cells || collective == Collective::kAllToAll) stretches = 2 * chunks;
  if (slot_bytes < stretches * alignment) {
    throw Error(text("a slot of ", slot_bytes, " bytes is too small for ", chunks, " shares"));
  }
  return slot_bytes / stretches / alignment * alignment;
}

}  // namespace

Call Piece::call_in(std::byte* slot, const Call& whole) const {
  Call call;
  call.request = whole.request;
  call.dtype = whole.dtype;
  const auto memory_of = [&](const Stretches& side) {
    std::byte* first = slot + side.front().place;
    const size_t end = side.back().place + side.back().room - side.front().place;
    SpanList spans;
    for (const size_t cut : cuts)
      spans.append(Span::contiguous(first + spans.bytes(), cut - spans.bytes()));
    spans.append(Span::contiguous(first + spans.bytes(), end - spans.bytes()));
    return spans;
  };
  call.output = memory_of(output);
  if (is_sharded(call.request.collective)) call.shards = memory_of(input);
  if (!residual.empty()) call.residual = memory_of(residual);
  if (is_personalized(call.request.collective)) {
    for (const Stretch& each : input) call.input_sizes.push_back(each.bytes / size_of(call.dtype));
    for (const Stretch& each : output)
      call.output_sizes.push_back(each.bytes / size_of(call.dtype));
  }
  return call;
}

std::vector<Piece> cut_into_pieces(const Call& call, int chunks, int rank, size_t slot_bytes) {
  const Piece whole = whole_shares(call, chunks, rank);
  const size_t width = widest_stretch(call, chunks, slot_bytes);
  const size_t longest = std::max(std::ranges::max(whole.input, {}, &Stretch::room).room,
                                  std::ranges::max(whole.output, {}, &Stretch::room).room);
  const CellMap cells(call);
  const size_t unit = size_of(call.dtype);
  std::vector<Piece> pieces;
  for (size_t offset = 0; offset < longest || pieces.empty(); offset += width) {
    Piece& piece = pieces.emplace_back(whole);
    const auto within = [&](size_t bytes) {
      return std::min(width, bytes - std::min(bytes, offset));
    };
    const auto place = [&](Piece::Stretches& side) {
      for (Stretch& each : side) {
        each = {each.start + offset, within(each.bytes), piece.bytes, within(each.room)};
        piece.bytes += each.room;
      }
    };
    place(piece.input);
    place(piece.residual);
    for (const Stretch& each : piece.residual) {
      const size_t first = each.place - piece.residual.front().place;
      cells.for_each_run(each.start / unit, each.bytes / unit, [&](const auto& part) {
        piece.cuts.push_back(first + part.position * unit);
      });
    }
    if (is_sharded(call.request.collective)) {
      place(piece.output);
    } else {
      piece.output = piece.input;
    }
  }
  return pieces;
}

}  // namespace bucketline::cuda
