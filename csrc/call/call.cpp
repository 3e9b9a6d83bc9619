#include "call/call.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "call/codec_format.h"
#include "call/overlap.h"

namespace bucketline {
namespace {

void check_dtype(const Request& request, DType dtype) {
  if (!reduces(request.collective)) return;
  if (!is_reducible(dtype) && dtype != DType::kBool) {
    throw TypeError(text("cannot reduce ", name(dtype), " tensors; convert them first"));
  }
  if (is_bitwise(request.op) && is_real_float(scalar_of(dtype))) {
    throw TypeError(
        text("op '", name(request.op), "' needs integer or bool tensors; got ", name(dtype)));
  }
  if (is_complex(dtype) && request.op != ReduceOp::kSum && request.op != ReduceOp::kAvg) {
    throw TypeError(text("op '", name(request.op), "' is not defined for ", name(dtype)));
  }
  if (request.op == ReduceOp::kAvg && !is_real_float(scalar_of(dtype))) {
    throw TypeError(text("op 'avg' needs floating-point tensors; got ", name(dtype)));
  }
  if (request.compression == Compression::kNone) return;
  if (!is_real_float(dtype)) {
    throw TypeError(text("compression needs real floating-point tensors; got ", name(dtype)));
  }
  if (request.op != ReduceOp::kSum && request.op != ReduceOp::kAvg) {
    throw ValueError(text("compression needs op 'sum' or 'avg'; got '", name(request.op), "'"));
  }
}

void check_shares(const Call& call, size_t rank, size_t world_size) {
  const Request& request = call.request;
  if (request.collective == Collective::kAllToAll) return;
  if (is_rooted(request.collective) && std::cmp_not_equal(rank, request.root)) return;
  const bool gathers = call.gathers();
  const SpanList& whole = call.whole();
  const SpanList& share = call.share();
  if (whole.bytes() != share.bytes() * world_size) {
    throw ValueError(text(name(request.collective), " on ", world_size, " ranks needs an ",
                          gathers ? "output " : "input ", world_size, " times as large as its ",
                          gathers ? "input" : "output", "; got ",
                          whole.bytes() / size_of(call.dtype), " and ",
                          share.bytes() / size_of(call.dtype), " elements"));
  }
  if (!lies_at(share, whole, rank * share.bytes()) && intersect(whole, share)) {
    throw ValueError(
        "output and input overlap in memory; they may only where the smaller is this rank's own "
        "share of the larger");
  }
}

void check_residual(const Call& call) {
  const auto same_size = [](const Span& a, const Span& b) { return a.bytes == b.bytes; };
  if (!std::ranges::equal(call.residual.spans(), call.output.spans(), same_size) ||
      !std::ranges::all_of(call.residual.spans(), &Span::is_contiguous) ||
      has_overlap({&call.output, &call.residual})) {
    throw ValueError("each tensor needs a contiguous residual of its own, of the same size");
  }
}

void check_half(const Call& call) {
  const Request& request = call.request;
  if (request.half != Half::kBoth && request.collective != Collective::kAllReduce) {
    throw ValueError(text("only all_reduce has halves; got ", name(request.collective)));
  }
  if (request.half == Half::kAllGather &&
      (request.op != ReduceOp::kSum || call.residual.bytes() != 0)) {
    throw ValueError("the second half only hands results out, so it takes no op and no residuals");
  }
}

}  // namespace

void Call::check(int rank, int world_size) const {
  if (is_transfer(request.collective) && (request.root == rank || world_size == 1)) {
    throw ValueError(text("rank ", rank, " cannot send to or receive from itself"));
  }
  check_dtype(request, dtype);
  check_half(*this);
  if (request.collective != Collective::kSend && has_overlap({&output})) {
    throw ValueError(
        "the tensors overlap in memory, with each other or, as after expand(), with themselves; "
        "clone() them first");
  }
  if (is_sharded(request.collective)) {
    check_shares(*this, static_cast<size_t>(rank), static_cast<size_t>(world_size));
  }
  if (residual.bytes() != 0) check_residual(*this);
}

Signature Call::signature() const {
  Signature signature{request.collective, dtype, request.op, request.algorithm,
                      request.compression};
  signature.root = static_cast<uint16_t>(request.root);
  signature.half = static_cast<uint8_t>(request.half);
  signature.count = bytes() / size_of(dtype);
  if (is_personalized(request.collective)) {
    signature.count = is_rooted(request.collective) ? share().bytes() / size_of(dtype) : 0;
  }
  signature.cuts = tag;
  if (has_scales(request.compression)) {
    for (const Span& span : output.spans()) signature.cuts = mix(signature.cuts, span.bytes);
  }
  return signature;
}

}  // namespace bucketline
