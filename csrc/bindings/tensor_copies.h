#pragma once

#include <pybind11/pybind11.h>

#include <mutex>
#include <utility>
#include <vector>

namespace bucketline::bindings {

// conj(), and the imaginary part of its result, only set a flag and leave the memory as it is.
bool is_lazy_view(pybind11::handle tensor, bool is_complex);

// Copies, which a call uses in place of tensors that the core cannot use where they lie. Every
// method needs the GIL.
class TensorCopies {
 public:
  // These two return the copy, and keep it alive.
  pybind11::handle resolve(pybind11::handle view, bool is_written);
  // For a transfer. A stream that waited for the match could hold up the very copy which the
  // peer's transfer needs, so the host does the waiting.
  pybind11::handle move_to_host(pybind11::handle tensor, bool is_written);
  // Gives the tensors the call's results, once. Returns only when they have them.
  void write_back();
  // For a call that may never end.
  void leak() { copies_.release(); }

 private:
  pybind11::list copies_;
  std::vector<std::pair<pybind11::object, pybind11::handle>> written_;  // each tensor and its copy
  pybind11::object stream_;                                             // of a GPU's transfer
  std::mutex writing_;  // since torch lets go of the GIL while it copies
};

}  // namespace bucketline::bindings
