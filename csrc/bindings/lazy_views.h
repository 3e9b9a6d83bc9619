#pragma once

#include <pybind11/pybind11.h>

#include <mutex>
#include <utility>
#include <vector>

namespace bucketline::bindings {

// conj(), and the imaginary part of its result, only set a flag and leave the memory as it is.
bool is_lazy_view(pybind11::handle tensor, bool is_complex);

// Plain copies, which a call uses in place of lazy views. Every method needs the GIL.
class LazyViews {
 public:
  // Returns the copy, and keeps it alive.
  pybind11::handle resolve(pybind11::handle view, bool is_written);
  // Gives the views the call's results, once. Returns only when they have them.
  void write_back();
  // For a call that may never end.
  void leak() { copies_.release(); }

 private:
  pybind11::list copies_;
  std::vector<std::pair<pybind11::object, pybind11::handle>> written_;  // each view and its copy
  std::mutex writing_;  // since torch lets go of the GIL while it copies
};

}  // namespace bucketline::bindings
