// The little that the native tests need: named cases, and checks that say where they failed.
#pragma once

#include <exception>
#include <initializer_list>
#include <iostream>
#include <random>
#include <stdexcept>
#include <string>
#include <string_view>

#include "base/error.h"

namespace bucketline::testing {

// Builtins, since the clang that runs the fuzz target may lack std::source_location.
inline void check(bool condition, const std::string& detail = {},
                  const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  if (!condition) throw std::logic_error(text(file, ":", line, ": ", detail));
}

// Tests must repeat, so their randomness is seeded.
inline std::mt19937 seeded(unsigned seed) {
  return std::mt19937(seed);
}

struct Case {
  std::string_view name;
  void (*run)();
};

// Runs the case named on the command line, or all of them.
inline int run_cases(int argc, char** argv, std::initializer_list<Case> cases) {
  int ran = 0;
  int failed = 0;
  for (const auto& [name, run] : cases) {
    if (argc > 1 && name != argv[1]) continue;
    ++ran;
    try {
      run();
      std::cout << "ok " << name << '\n' << std::flush;
    } catch (const std::exception& error) {
      ++failed;
      std::cout << "FAILED " << name << ": " << error.what() << '\n' << std::flush;
    }
  }
  return ran > 0 && failed == 0 ? 0 : 1;
}

}  // namespace bucketline::testing
