#include "bindings/extras.h"

#include <limits>
#include <string>
#include <vector>

#include "base/error.h"

namespace py = pybind11;

namespace bucketline::bindings {
namespace {

uint64_t read_natural(const char* name, py::handle given) {
  const auto number = py::reinterpret_steal<py::object>(
      PyBool_Check(given.ptr()) ? nullptr : PyNumber_Index(given.ptr()));
  if (!number) {
    PyErr_Clear();
    throw TypeError(text(name, " must be an integer; got ", std::string(py::repr(given))));
  }
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(number.ptr(), &overflow);
  if (value < 0) {
    throw ValueError(text(name, " must be from 0 to ", std::numeric_limits<int64_t>::max(),
                          "; got ", std::string(py::repr(number))));
  }
  return static_cast<uint64_t>(value);
}

std::vector<size_t> read_sizes(const char* name, py::handle given) {
  if (given.is_none()) return {};
  if (PySequence_Check(given.ptr()) == 0) {
    throw TypeError(
        text(name, " must be a list of integers or None; got ", std::string(py::repr(given))));
  }
  const std::string each = std::string("each of ") + name;
  std::vector<size_t> sizes;
  for (const py::handle size : given) sizes.push_back(read_natural(each.c_str(), size));
  if (sizes.empty()) throw ValueError(text(name, " is empty; pass None for equal shares"));
  return sizes;
}

}  // namespace

void read_extras(const Extras& extras, Call& call) {
  if (extras.tag) call.tag = read_natural("tag", extras.tag);
  if (extras.output_sizes) call.output_sizes = read_sizes("output_sizes", extras.output_sizes);
  if (extras.input_sizes) call.input_sizes = read_sizes("input_sizes", extras.input_sizes);
}

}  // namespace bucketline::bindings
