#include "bindings/lazy_views.h"

#include "bindings/scopes.h"

namespace py = pybind11;

namespace bucketline::bindings {
namespace {

bool asks(py::handle tensor, PyObject* method) {
  const auto answer =
      py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(tensor.ptr(), method));
  if (!answer) throw py::error_already_set();
  return answer.ptr() == Py_True;
}

}  // namespace

bool is_lazy_view(py::handle tensor, bool is_complex) {
  static PyObject* const kIsNeg = PyUnicode_InternFromString("is_neg");
  static PyObject* const kIsConj = PyUnicode_InternFromString("is_conj");
  return asks(tensor, kIsNeg) || (is_complex && asks(tensor, kIsConj));
}

py::handle LazyViews::resolve(py::handle view, bool is_written) {
  // Through `data`, which keeps the memory, and leaves the version counter to the caller.
  const py::object alias = view.attr("data");
  const py::object copy = alias.attr("clone")();
  copies_.append(copy);
  if (is_written) written_.emplace_back(alias, copy);
  return copy.ptr();
}

void LazyViews::write_back() {
  std::unique_lock lock(writing_, std::defer_lock);
  {
    const WithoutGil unlocked;
    lock.lock();
  }
  const Entered for_inference_tensors(py::module_::import("torch").attr("inference_mode")());
  for (const auto& [view, copy] : std::exchange(written_, {})) view.attr("copy_")(copy);
}

}  // namespace bucketline::bindings
