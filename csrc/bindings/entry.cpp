#include "bindings/entry.h"

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "bindings/dispatcher.h"
#include "bindings/errors.h"
#include "bindings/scopes.h"
#include "bindings/work.h"

namespace py = pybind11;

namespace bucketline::bindings {
namespace {

// In the order of the positional arguments, with the options that make a Request last.
enum Parameter : uint8_t {
  kOutput,
  kInput,
  kResiduals,
  kAsyncOp,
  kTag,
  kOutputSizes,
  kInputSizes,
  kCollective
};
constexpr std::array kNames = {
    "output",     "input", "residuals",      "async_op",    "tag",  "output_sizes", "input_sizes",
    "collective", "op",    "algorithm",      "compression", "root", "peer",         "lane",
    "half",       "as_is", "is_awaited_soon"};
constexpr size_t kOptions = kNames.size() - kCollective;

// Null where an argument is left out.
using Arguments = std::array<PyObject*, kNames.size()>;
using Options = std::span<PyObject* const, kOptions>;

py::object interned(const char* name) {
  return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(name));
}

class Entry {
 public:
  Entry(const py::object& dispatcher, py::function check_options, py::function future_of)
      : dispatcher_object_(dispatcher),
        dispatcher_(dispatcher.cast<Dispatcher&>()),
        check_options_(std::move(check_options)),
        future_of_(std::move(future_of)),
        profiler_(py::module_::import("torch.autograd.profiler").attr("__dict__")) {
    std::ranges::transform(kNames, names_.begin(), interned);
    for (const py::handle sign : tracers_.attr("SIGNS_OF_TRACING")) {
      signs_of_tracing_.push_back(py::reinterpret_borrow<py::object>(sign));
    }
  }

  py::object call(PyObject* const* values, size_t positional, PyObject* keywords) {
    const Arguments arguments = bind(values, positional, keywords);
    const Request request = request_for(std::span(arguments).last<kOptions>());
    const py::handle async_op = arguments[kAsyncOp];
    if (!PyBool_Check(async_op.ptr())) {
      throw TypeError(
          text("async_op must be True or False; got ", std::string(py::repr(async_op))));
    }
    if (may_be_traced()) tracers_.attr("refuse_recording")();
    std::optional<Entered> range;
    if (PyDict_GetItemWithError(profiler_.ptr(), is_profiling_.ptr()) == Py_True) {
      range.emplace(profiler_["record_function"](range_name(request.collective)));
    }
    auto operation =
        dispatcher_.start(request, {arguments[kOutput], arguments[kInput], arguments[kResiduals]},
                          {arguments[kTag], arguments[kOutputSizes], arguments[kInputSizes]},
                          async_op.ptr() == Py_True);
    return operation ? py::cast(Work(dispatcher_object_, std::move(operation), future_of_))
                     : py::none();
  }

 private:
  struct Checked {
    std::array<py::object, kOptions> options;
    Request request;
  };

  bool may_be_traced() const {
    return std::ranges::any_of(signs_of_tracing_, [](const py::object& sign) {
      const auto answer = py::reinterpret_steal<py::object>(PyObject_CallNoArgs(sign.ptr()));
      if (!answer) throw py::error_already_set();
      return PyObject_IsTrue(answer.ptr()) != 0;
    });
  }

  Arguments bind(PyObject* const* values, size_t positional, PyObject* keywords) {
    if (positional < 1 || positional > 3) throw TypeError("expected a collective and its tensors");
    Arguments arguments = {Py_None, Py_None, Py_None, Py_False};
    arguments[kCollective] = values[0];
    for (size_t i = 1; i < positional; ++i) arguments[i - 1] = values[i];
    if (keywords != last_keywords_.ptr()) learn(keywords);
    for (size_t i = 0; i < last_parameters_.size(); ++i) {
      arguments[last_parameters_[i]] = values[positional + i];
    }
    return arguments;
  }

  // One place in a program always passes the same tuple, whose names Python has interned.
  void learn(PyObject* keywords) {
    last_keywords_ = {};
    last_parameters_.clear();
    for (Py_ssize_t i = 0; keywords != nullptr && i < PyTuple_GET_SIZE(keywords); ++i) {
      PyObject* keyword = PyTuple_GET_ITEM(keywords, i);
      const auto name = std::ranges::find(names_, keyword, [](auto& known) { return known.ptr(); });
      if (name == names_.end()) {
        last_parameters_.clear();
        throw TypeError("got an unexpected keyword argument");
      }
      last_parameters_.push_back(name - names_.begin());
    }
    last_keywords_ = py::reinterpret_borrow<py::object>(keywords);
  }

  // Programs pass the same few objects again and again, so those are recognised by identity.
  Request request_for(Options options) {
    const auto is_same = [](PyObject* given, const py::object& known) {
      return given == known.ptr();
    };
    for (const Checked& checked : checked_) {
      if (std::ranges::equal(options, checked.options, is_same)) return checked.request;
    }
    Checked fresh;
    const py::dict given;
    for (size_t i = 0; i < kOptions; ++i) {
      fresh.options[i] = py::reinterpret_borrow<py::object>(options[i]);
      if (options[i] != nullptr) given[names_[kCollective + i]] = fresh.options[i];
    }
    const auto request = check_options_(**given).cast<Request>();
    fresh.request = request;
    std::swap(checked_[oldest_++ % checked_.size()], fresh);
    return request;
  }

  py::object dispatcher_object_;
  Dispatcher& dispatcher_;
  py::function check_options_;
  py::function future_of_;
  py::dict profiler_;
  py::object is_profiling_ = interned("_is_profiler_enabled");
  py::object tracers_ = py::module_::import("bucketline._comm.tracers");
  std::vector<py::object> signs_of_tracing_;
  std::array<py::object, kNames.size()> names_;
  py::object last_keywords_;
  std::vector<size_t> last_parameters_;
  std::array<Checked, 64> checked_;
  size_t oldest_ = 0;
};

PyObject* enter(PyObject* capsule, PyObject* const* values, Py_ssize_t count, PyObject* keywords) {
  try {
    auto* entry = static_cast<Entry*>(PyCapsule_GetPointer(capsule, nullptr));
    return entry->call(values, count, keywords).release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::exception& error) {
    set_python_error(error);
  }
  return nullptr;
}

}  // namespace

py::object make_entry(const py::object& dispatcher, py::function check_options,
                      py::function future_of) {
  // CPython's way of storing a function of another signature.
  // NOLINTNEXTLINE(bugprone-casting-through-void)
  const auto function = reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(enter));
  static PyMethodDef definition = {"run", function, METH_FASTCALL | METH_KEYWORDS, nullptr};
  const py::capsule entry(new Entry(dispatcher, std::move(check_options), std::move(future_of)),
                          [](void* owned) { delete static_cast<Entry*>(owned); });
  PyObject* bound = PyCFunction_New(&definition, entry.ptr());
  if (bound == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(bound);
}

}  // namespace bucketline::bindings
