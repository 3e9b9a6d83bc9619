#include "bindings/tensor_copies.h"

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

py::handle TensorCopies::resolve(py::handle view, bool is_written) {
  // Through `data`, which keeps the memory, and leaves the version counter to the caller.
  const py::object alias = view.attr("data");
  const py::object copy = alias.attr("clone")();
  copies_.append(copy);
  if (is_written) written_.emplace_back(alias, copy);
  return copy.ptr();
}

py::handle TensorCopies::move_to_host(py::handle tensor, bool is_written) {
  const py::object alias = tensor.attr("data");
  const py::object copy = alias.attr("new_empty")(alias.attr("shape"), py::arg("device") = "cpu");
  copies_.append(copy);
  if (is_written) {
    written_.emplace_back(alias, copy);
    stream_ = py::module_::import("bucketline._streams").attr("current")(alias.attr("device"));
  } else {
    copy.attr("copy_")(alias);
  }
  return copy.ptr();
}

void TensorCopies::write_back() {
  std::unique_lock lock(writing_, std::defer_lock);
  {
    const WithoutGil unlocked;
    lock.lock();
  }
  const Entered for_inference_tensors(py::module_::import("torch").attr("inference_mode")());
  for (const auto& [tensor, copy] : std::exchange(written_, {})) {
    // Any thread may get here, and an upload must follow the receiver's earlier work.
    stream_ ? py::module_::import("bucketline._streams").attr("upload")(stream_, tensor, copy)
            : tensor.attr("copy_")(copy);
  }
}

}  // namespace bucketline::bindings
