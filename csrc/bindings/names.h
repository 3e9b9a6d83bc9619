#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "base/error.h"

namespace bucketline::bindings {

// The enumerator that has this name.
template <typename Enum, size_t kCount>
Enum named(const std::array<std::string_view, kCount>& names, const std::string& wanted) {
  const auto found = std::ranges::find(names, wanted);
  if (found == names.end()) throw ValueError(text("unknown option '", wanted, "'"));
  return static_cast<Enum>(found - names.begin());
}

}  // namespace bucketline::bindings
