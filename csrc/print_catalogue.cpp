// Prints the algorithms and codecs as JSON, for python/bucketline/_catalogue.py, which explains it.
#include <algorithm>
#include <bit>
#include <cstdlib>
#include <functional>
#include <iomanip>
#include <iostream>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"
#include "call/codec_format.h"
#include "schedule/catalogue.h"
#include "schedule/checker.h"

namespace bucketline {
namespace {

constexpr int kMostRanks = 1 << 20;
// Enough for the patterns of peers, and the orders of summation, to differ.
constexpr int kRanksExamined = 16;

std::string join(const auto& items, const auto& spell, const char* separator = ", ") {
  std::string joined;
  for (const auto& item : items) {
    joined += text(joined.empty() ? "" : separator, std::setprecision(12), spell(item));
  }
  return joined;
}

std::string field(std::string_view key, const auto&... value) {
  return text(std::quoted(key), ": ", std::boolalpha, std::setprecision(12), value...);
}

// Both ends of each stretch with the same number of levels, within which the figures are linear.
std::vector<int> rank_counts() {
  std::vector<int> counts{2};
  for (int power = 2; power < kMostRanks; power *= 2)
    counts.insert(counts.end(), {power + 1, 2 * power});
  return counts;
}

const char* peers_of(std::span<const Schedule> schedules) {
  bool neighbours = true;
  bool doubling = true;
  for (int rank = 0; rank < kRanksExamined; ++rank) {
    for (const Step& step : schedules[rank].steps) {
      for (const int peer : step.destinations) {
        const int gap = std::min(std::abs(peer - rank), kRanksExamined - std::abs(peer - rank));
        neighbours &= gap == 1;
        doubling &= std::has_single_bit(static_cast<unsigned>(gap));
      }
    }
  }
  if (neighbours) return "neighbours";
  return doubling ? "doubling" : "all";
}

std::string describe_form(const Form& form) {
  const auto schedules =
      make_schedules(form, Collective::kAllReduce, 0, {.hosts = std::vector<int>(kRanksExamined)});
  const bool in_shares = schedules.front().chunks > 1;
  const auto column = [&](std::string_view key, double Traffic::* figure, bool per_share = false) {
    const auto at = [&](int size) {
      return form.traffic(Collective::kAllReduce, size).*figure * (per_share ? size : 1);
    };
    return text(",\n    ", field(key, "[", join(rank_counts(), at), "]"));
  };
  return text("\n   {", field("peers", std::quoted(peers_of(schedules))), ", ",
              field("in_shares", in_shares), ", ", field("has_halves", form.has_halves),
              column("hops", &Traffic::hops), column("messages", &Traffic::messages),
              column("chunks", &Traffic::volume, in_shares), column("relays", &Traffic::relays),
              "}");
}

std::string algorithm_entry(Algorithm algorithm) {
  std::vector<Form> own;
  for (const Form& form : forms()) {
    if (form.algorithm == algorithm) own.push_back(form);
  }
  bool fixed = true;
  for (int size = 2; size <= kRanksExamined; ++size) {
    for (const int hosts : {1, 3}) {
      Topology topology;
      for (int rank = 0; rank < size; ++rank) topology.hosts.push_back(rank % hosts);
      fixed &= adds_in_one_order(algorithm, topology);
    }
  }
  return field(name(algorithm), "{", field("fixed_order", fixed), ", ",
               field("forms", "[", join(own, describe_form, ","), "]}"));
}

std::string codec_entry(Compression codec) {
  const CodecFormat format = format_of(codec);
  return field(name(codec), "{", field("element_bytes", format.element_bytes), ", ",
               field("scale_bytes", format.scale_bytes), ", ", field("rounding", format.rounding),
               "}");
}

// The first enumerator, `auto` or `none`, has no entry.
template <typename Enum>
std::string entries(size_t stop, std::string (*entry)(Enum)) {
  std::vector<Enum> members;
  for (size_t number = 1; number < stop; ++number) members.push_back(static_cast<Enum>(number));
  return text("{\n  ", join(members, entry, ",\n  "), "}");
}

void print_catalogue() {
  const auto quoted = [](std::string_view word) { return std::quoted(word); };
  const auto compressing = [](const Shape& shape) {
    return std::quoted(name(compressing_form(Algorithm::kAuto, shape).algorithm));
  };
  const std::vector<std::string> fields = {
      field("about", quoted("Written by `make catalogue`. Do not edit.")),
      field("collectives", "[", join(kCollectiveNames, quoted), "]"),
      field("ops", "[", join(kOpNames, quoted), "]"),
      field("cell_elements", kCellElements),
      field("codecs", entries(kCompressionNames.size(), codec_entry)),
      field("compressing_algorithm", compressing({})),
      field("hierarchical_algorithm", compressing({.ranks = 4, .hosts = 2, .most = 2})),
      field("rank_counts", "[", join(rank_counts(), std::identity()), "]"),
      field("algorithms", entries(static_cast<size_t>(Algorithm::kNccl), algorithm_entry)),
  };
  std::cout << "{" << join(fields, std::identity(), ",\n ") << "}\n";
}

}  // namespace
}  // namespace bucketline

int main() {
  bucketline::print_catalogue();
}
