#include "bindings/entry.h"

#include <algorithm>
#include <array>
#include <memory>
#include <span>
#include <utility>

#include "bindings/errors.h"
#include "bindings/host_communicator.h"
#include "bindings/tensors.h"

namespace py = pybind11;

namespace bucketline::bindings {
namespace {

constexpr size_t kOptions = 6;
constexpr size_t kArguments = kOptions + std::tuple_size_v<Arguments> + 1;
using Options = std::span<PyObject* const, kOptions>;

class Entry {
 public:
  Entry(const py::object& host, py::function check_options, py::function run_on_gpu)
      : host_object_(host),
        host_(host.cast<HostCommunicator&>()),
        check_options_(std::move(check_options)),
        run_on_gpu_(std::move(run_on_gpu)),
        profiler_(py::module_::import("torch.autograd.profiler").attr("__dict__")) {}

  py::object call(std::span<PyObject* const, kArguments> arguments) {
    const Request request = request_for(arguments.first<kOptions>());
    const Arguments tensors = {arguments[kOptions], arguments[kOptions + 1],
                               arguments[kOptions + 2]};
    const py::handle async_op = arguments.back();
    if (!PyBool_Check(async_op.ptr())) {
      throw TypeError(
          text("async_op must be True or False; got ", std::string(py::repr(async_op))));
    }
    const bool is_async = async_op.ptr() == Py_True;
    if (PyDict_GetItem(profiler_.ptr(), is_profiling_.ptr()) != Py_True) {
      return start(request, tensors, is_async);
    }
    const py::object range =
        profiler_["record_function"](text("bucketline::", name(request.collective)));
    const auto leave = [&] { range.attr("__exit__")(py::none(), py::none(), py::none()); };
    range.attr("__enter__")();
    try {
      py::object work = start(request, tensors, is_async);
      leave();
      return work;
    } catch (...) {
      leave();
      throw;
    }
  }

 private:
  struct Checked {
    std::array<py::object, kOptions> options;
    Request request;
  };

  // Programs pass the same few objects again and again, so those are recognised by identity.
  Request request_for(Options options) {
    const auto is_same = [](PyObject* given, const py::object& known) {
      return given == known.ptr();
    };
    for (const Checked& checked : checked_) {
      if (std::ranges::equal(options, checked.options, is_same)) return checked.request;
    }
    Checked fresh;
    std::ranges::transform(options, fresh.options.begin(), [](PyObject* option) {
      return py::reinterpret_borrow<py::object>(option);
    });
    const auto request = std::apply(check_options_, fresh.options).cast<Request>();
    fresh.request = request;
    std::swap(checked_[oldest_++ % checked_.size()], fresh);
    return request;
  }

  py::object start(const Request& request, const Arguments& tensors, bool is_async) {
    int device = kHostDevice;
    if (is_async) {
      auto operation = std::make_shared<Operation>();
      operation->call.request = request;
      device = host_.submit(operation, tensors);
      if (device == kHostDevice) return py::cast(Work(host_object_, std::move(operation)));
    } else {
      device = host_.run(request, tensors);
      if (device == kHostDevice) return py::none();
    }
    return run_on_gpu_(device, Request(request), tensors[0], tensors[1], tensors[2], is_async);
  }

  py::object host_object_;
  HostCommunicator& host_;
  py::function check_options_;
  py::function run_on_gpu_;
  py::dict profiler_;
  py::str is_profiling_{"_is_profiler_enabled"};
  std::array<Checked, 64> checked_;
  size_t oldest_ = 0;
};

PyObject* enter(PyObject* capsule, PyObject* const* arguments, Py_ssize_t count) {
  try {
    if (count != kArguments) throw TypeError(text("expected ", kArguments, " arguments"));
    auto* entry = static_cast<Entry*>(PyCapsule_GetPointer(capsule, nullptr));
    return entry->call(std::span<PyObject* const, kArguments>(arguments, kArguments))
        .release()
        .ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::exception& error) {
    set_python_error(error);
  }
  return nullptr;
}

}  // namespace

py::object make_entry(const py::object& host, py::function check_options, py::function run_on_gpu) {
  // CPython's way of storing a function of another signature.
  // NOLINTNEXTLINE(bugprone-casting-through-void)
  const auto function = reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(enter));
  static PyMethodDef definition = {"enter", function, METH_FASTCALL, nullptr};
  const py::capsule entry(new Entry(host, std::move(check_options), std::move(run_on_gpu)),
                          [](void* owned) { delete static_cast<Entry*>(owned); });
  PyObject* bound = PyCFunction_New(&definition, entry.ptr());
  if (bound == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(bound);
}

}  // namespace bucketline::bindings
