// The one place where the options of a call are checked. All of these throw TypeError or
// ValueError.
#pragma once

#include <pybind11/pybind11.h>

#include "call/call.h"

namespace bucketline::bindings {

// What a caller has passed beside the tensors. Each is null if it was left out.
struct Options {
  pybind11::handle collective{};
  pybind11::handle op{};
  pybind11::handle algorithm{};
  pybind11::handle compression{};
  pybind11::handle root{};
  pybind11::handle peer{};  // a "recv" without one takes a send of any rank
  pybind11::handle lane{};
  pybind11::handle half{};
  pybind11::handle as_is{};
  pybind11::handle is_awaited_soon{};
  pybind11::handle async_op{};
  pybind11::handle tag{};
  pybind11::handle output_sizes{};
  pybind11::handle input_sizes{};
};

Request read_request(const Options& options, int world_size, int lanes);
// The options that belong to the call's data rather than to its Request.
void read_tag_and_sizes(const Options& options, Call& call);
// For options that are given once, for later calls. Returns the codec's name, or None.
pybind11::object check_compression(pybind11::handle compression, pybind11::handle algorithm);
// False if it was left out.
bool read_flag(const char* name, pybind11::handle given);
// Of a number or a timedelta.
double read_timeout(pybind11::handle given);

}  // namespace bucketline::bindings
