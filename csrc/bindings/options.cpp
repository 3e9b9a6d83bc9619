#include "bindings/options.h"

#include <algorithm>
#include <limits>
#include <string>
#include <vector>

#include "base/error.h"
#include "schedule/catalogue.h"

namespace py = pybind11;

namespace bucketline::bindings {
namespace {

constexpr int64_t kLargestInteger = std::numeric_limits<int64_t>::max();

std::string repr_of(py::handle value) {
  return py::repr(value);
}

// The first of the `names` is the default.
template <typename Enum, size_t kCount>
Enum read_choice(const char* option, py::handle given,
                 const std::array<std::string_view, kCount>& names) {
  if (!given) return Enum{};
  const bool is_text = PyUnicode_Check(given.ptr());
  if (is_text) {
    Py_ssize_t length = 0;
    const char* characters = PyUnicode_AsUTF8AndSize(given.ptr(), &length);
    if (characters == nullptr) throw py::error_already_set();
    const auto found = std::ranges::find(names, std::string_view(characters, length));
    if (found != names.end()) return static_cast<Enum>(found - names.begin());
  }
  std::string message = text(option, " must be one of ");
  for (const auto& each : names) message += text(&each == names.data() ? "'" : ", '", each, "'");
  message += "; got " + repr_of(given);
  if (is_text || given.is_none()) throw ValueError(message);
  throw TypeError(message);
}

int64_t read_integer(const char* option, py::handle given, int64_t highest) {
  if (!given) return 0;
  const auto number = py::reinterpret_steal<py::object>(
      PyBool_Check(given.ptr()) ? nullptr : PyNumber_Index(given.ptr()));
  if (!number) {
    PyErr_Clear();
    throw TypeError(text(option, " must be an integer; got ", repr_of(given)));
  }
  int overflow = 0;  // which also makes the value -1
  const int64_t value = PyLong_AsLongLongAndOverflow(number.ptr(), &overflow);
  if (value >= 0 && value <= highest) return value;
  throw ValueError(text(option, " must be from 0 to ", highest, "; got ", repr_of(number)));
}

std::vector<size_t> read_sizes(const char* option, py::handle given) {
  if (given.is_none()) return {};
  if (PySequence_Check(given.ptr()) == 0) {
    throw TypeError(text(option, " must be a list of integers or None; got ", repr_of(given)));
  }
  const std::string each = std::string("each of ") + option;
  std::vector<size_t> sizes;
  for (const py::handle size : given) {
    sizes.push_back(read_integer(each.c_str(), size, kLargestInteger));
  }
  if (sizes.empty()) throw ValueError(text(option, " is empty; pass None for equal shares"));
  return sizes;
}

int read_root_or_peer(Collective collective, const Options& options, int world_size) {
  const auto read_rank = [&](const char* option, py::handle given) {
    return static_cast<int>(read_integer(option, given, world_size - 1));
  };
  if (collective == Collective::kSend) return read_rank("dst", options.peer);
  if (collective != Collective::kRecv) return read_rank("root", options.root);
  return options.peer ? read_rank("src", options.peer) : kAnySource;
}

Compression read_compression(py::handle given, Algorithm algorithm) {
  if (given.is_none()) return Compression::kNone;
  const auto compression = read_choice<Compression>("compression", given, kCompressionNames);
  const auto is_asked_for = [&](const Form& form) {
    return form.compresses && form.algorithm == algorithm;
  };
  if (compression == Compression::kNone || algorithm == Algorithm::kAuto ||
      std::ranges::any_of(forms(), is_asked_for)) {
    return compression;
  }
  std::string allowed = "'auto'";
  for (const Form& form : forms()) {
    if (form.compresses) allowed += text(" or '", name(form.algorithm), "'");
  }
  throw ValueError(text("compression='", name(compression), "' needs algorithm ", allowed,
                        ", which round a value at most twice; '", name(algorithm),
                        "' would round it at every hop"));
}

}  // namespace

Request read_request(const Options& options, int world_size, int lanes) {
  const auto collective =
      read_choice<Collective>("collective", options.collective, kCollectiveNames);
  const auto algorithm = read_choice<Algorithm>("algorithm", options.algorithm, kAlgorithmNames);
  return {.collective = collective,
          .op = read_choice<ReduceOp>("op", options.op, kOpNames),
          .algorithm = algorithm,
          .compression = read_compression(options.compression, algorithm),
          .root = read_root_or_peer(collective, options, world_size),
          .lane = static_cast<int>(read_integer("lane", options.lane, lanes - 1)),
          .half = read_choice<Half>("half", options.half, kHalfNames),
          .as_is = read_flag("as_is", options.as_is),
          .is_awaited_soon = read_flag("is_awaited_soon", options.is_awaited_soon)};
}

void read_tag_and_sizes(const Options& options, Call& call) {
  call.tag = read_integer("tag", options.tag, kLargestInteger);
  if (options.output_sizes) call.output_sizes = read_sizes("output_sizes", options.output_sizes);
  if (options.input_sizes) call.input_sizes = read_sizes("input_sizes", options.input_sizes);
}

py::object check_compression(py::handle compression, py::handle algorithm) {
  const Compression codec =
      read_request({.algorithm = algorithm, .compression = compression}, 1, 1).compression;
  return codec == Compression::kNone ? py::none() : py::cast(name(codec));
}

bool read_flag(const char* name, py::handle given) {
  if (!given || PyBool_Check(given.ptr())) return given.ptr() == Py_True;
  throw TypeError(text(name, " must be True or False; got ", repr_of(given)));
}

double read_timeout(py::handle given) {
  const py::object number = py::hasattr(given, "total_seconds")
                                ? given.attr("total_seconds")()
                                : py::reinterpret_borrow<py::object>(given);
  const double seconds = PyFloat_AsDouble(number.ptr());
  if (PyErr_Occurred() != nullptr || PyBool_Check(number.ptr())) {
    PyErr_Clear();
    throw TypeError(
        text("timeout must be a number of seconds or a timedelta; got ", repr_of(given)));
  }
  if (seconds > 0) return seconds;
  throw ValueError(text("timeout must be more than 0 seconds; got ", repr_of(number)));
}

}  // namespace bucketline::bindings
