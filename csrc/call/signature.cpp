#include "call/signature.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>
#include <vector>

namespace bucketline {
namespace {

using Field = std::pair<std::string_view, std::string>;

std::array<Field, 10> fields(const Signature& call) {
  return {{{"collective", text(name(call.collective))},
           {"device", call.on_gpu != 0 ? "cuda" : "cpu"},
           {"dtype", text(name(call.dtype))},
           {"count", text(call.count)},
           {"op", text(name(call.op))},
           {"root", text(call.root)},
           {"algorithm", text(name(call.algorithm))},
           {"compression", text(name(call.compression))},
           {"half", text(kHalfNames[call.half])},
           {"tensor_sizes", text("#", std::hex, call.cuts)}}};
}

struct Party {
  Signature call;
  std::vector<int> ranks;
};

std::string describe_differences(const Signature& call, const std::vector<Party>& parties) {
  const auto own = fields(call);
  std::string list;
  for (size_t i = 0; i < own.size(); ++i) {
    const auto differs = [&](const Party& party) { return fields(party.call)[i] != own[i]; };
    if (std::ranges::none_of(parties, differs)) continue;
    if (i == 0) return call.describe();
    if (i + 1 == own.size() && !list.empty()) break;
    list += text(list.empty() ? "" : ", ", own[i].first, "=", own[i].second);
  }
  return list;
}

}  // namespace

uint64_t Signature::tag(uint64_t sequence) const {
  static_assert(sizeof(Signature) == 3 * sizeof(uint64_t), "padding would make tags differ");
  uint64_t hash = mix(0, sequence + 1);
  for (const uint64_t word : std::bit_cast<std::array<uint64_t, 3>>(*this)) hash = mix(hash, word);
  return hash;
}

bool Signature::is_valid() const {
  const auto is_named = [](auto value, const auto& names) {
    return static_cast<size_t>(value) < names.size();
  };
  return is_named(collective, kCollectiveNames) && is_named(dtype, kDTypeNames) &&
         is_named(op, kOpNames) && is_named(algorithm, kAlgorithmNames) &&
         is_named(compression, kCompressionNames) && is_named(half, kHalfNames) && on_gpu <= 1;
}

std::string Signature::describe() const {
  if (collective == Collective::kBarrier) return "barrier()";
  if (collective == Collective::kAllToAll) return text("all_to_all(dtype=", name(dtype), ")");
  return text(name(collective), "(count=", count, ", dtype=", name(dtype),
              reduces(collective) ? text(", op=", name(op)) : "",
              is_rooted(collective) ? text(", root=", root) : "",
              is_transfer(collective) ? text(", tag=", cuts) : "", ")");
}

Failure explain_mismatch(const std::map<int, Signature>& calls, const std::string& lane,
                         uint64_t sequence) {
  std::vector<Party> parties;
  for (const auto& [rank, call] : calls) {
    auto party = std::ranges::find(parties, call, &Party::call);
    if (party == parties.end()) party = parties.insert(party, {call, {}});
    party->ranks.push_back(rank);
  }
  std::ranges::stable_sort(parties, {}, [](const Party& party) { return party.ranks.size(); });
  const Party& largest = parties.back();
  const bool tied = parties.size() > 1 && (&largest - 1)->ranks.size() == largest.ranks.size();

  Failure failure{FailureKind::kMismatch, {}, {}};
  failure.message = text("the ranks disagree on call ", sequence + 1, " of ", lane, " (",
                         name(largest.call.collective), "): ");
  for (const Party& party : parties) {
    failure.message +=
        text(list_ranks(party.ranks), party.ranks.size() == 1 ? " has " : " have ",
             describe_differences(party.call, parties), &party == &largest ? "" : "; ");
    if (tied || &party != &largest) {
      failure.ranks.insert(failure.ranks.end(), party.ranks.begin(), party.ranks.end());
    }
  }
  std::ranges::sort(failure.ranks);
  return failure;
}

}  // namespace bucketline
