#include "base/error.h"

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace bucketline {

std::string list_ranks(const std::vector<int>& ranks) {
  constexpr size_t kMostListed = 12;
  std::string list = ranks.size() == 1 ? "rank" : "ranks";
  for (size_t i = 0; i < std::min(ranks.size(), kMostListed); ++i) {
    list += text(i == 0 ? " " : ", ", ranks[i]);
  }
  if (ranks.size() > kMostListed) list += text(" and ", ranks.size() - kMostListed, " more");
  return list;
}

void throw_system_error(const std::string& action) {
  const int code = errno;
  const char* cure = code == EMFILE ? "; raise the limit with `ulimit -n`" : "";
  throw Error(text("could not ", action, ": ", std::generic_category().message(code), cure));
}

}  // namespace bucketline
