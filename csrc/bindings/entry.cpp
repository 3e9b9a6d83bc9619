#include "bindings/entry.h"

#include <algorithm>
#include <array>
#include <optional>
#include <tuple>
#include <utility>

#include "bindings/dispatcher.h"
#include "bindings/errors.h"
#include "bindings/scopes.h"
#include "bindings/work.h"

namespace py = pybind11;

namespace bucketline::bindings {
namespace {

struct Arguments : Options {
  py::handle residuals = Py_None;
};

constexpr auto kKeywords = std::to_array<std::pair<const char*, py::handle Arguments::*>>({
    {"op", &Arguments::op},
    {"algorithm", &Arguments::algorithm},
    {"compression", &Arguments::compression},
    {"lane", &Arguments::lane},
    {"async_op", &Arguments::async_op},
    {"root", &Arguments::root},
    {"peer", &Arguments::peer},
    {"tag", &Arguments::tag},
    {"output_sizes", &Arguments::output_sizes},
    {"input_sizes", &Arguments::input_sizes},
    {"residuals", &Arguments::residuals},
    {"half", &Arguments::half},
    {"as_is", &Arguments::as_is},
    {"is_awaited_soon", &Arguments::is_awaited_soon},
});

py::object interned(const char* name) {
  return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(name));
}

class Entry {
 public:
  Entry(const py::object& dispatcher, py::function future_of)
      : dispatcher_object_(dispatcher),
        dispatcher_(dispatcher.cast<Dispatcher&>()),
        future_of_(std::move(future_of)),
        profiler_(py::module_::import("torch.autograd.profiler").attr("__dict__")) {
    for (size_t i = 0; i < kKeywords.size(); ++i) keywords_[i] = interned(kKeywords[i].first);
    std::tie(make_fx_globals_, make_fx_tracer_) =
        tracers_.attr("MAKE_FX_VARIABLE").cast<std::pair<py::dict, py::str>>();
  }

  py::object call(PyObject* const* values, size_t positional, PyObject* keywords) {
    if (positional < 1 || positional > 3) throw TypeError("expected a collective and its tensors");
    Arguments arguments = read_keywords(keywords, values + positional);
    arguments.collective = values[0];
    const Request request = dispatcher_.read_request(arguments);
    if (may_be_traced()) tracers_.attr("refuse_recording")();
    std::optional<Entered> range;
    if (PyDict_GetItemWithError(profiler_.ptr(), is_profiling_.ptr()) == Py_True) {
      range.emplace(profiler_["record_function"](range_name(request.collective)));
    }
    const Tensors tensors = {positional > 1 ? values[1] : Py_None,
                             positional > 2 ? values[2] : Py_None, arguments.residuals};
    auto operation = dispatcher_.start(request, tensors, arguments);
    return operation ? py::cast(Work(dispatcher_object_, std::move(operation), future_of_))
                     : py::none();
  }

 private:
  bool may_be_traced() const {
    if (PyDict_GetItemWithError(make_fx_globals_.ptr(), make_fx_tracer_.ptr()) != Py_None)
      return true;
    const auto answer =
        py::reinterpret_steal<py::object>(PyObject_CallNoArgs(is_jit_tracing_.ptr()));
    if (!answer) throw py::error_already_set();
    return answer.ptr() == Py_True;
  }

  // Python interns the keywords that stand in a program, so their addresses tell them apart.
  Arguments read_keywords(PyObject* names, PyObject* const* values) const {
    Arguments arguments;
    for (Py_ssize_t i = 0; names != nullptr && i < PyTuple_GET_SIZE(names); ++i) {
      PyObject* name = PyTuple_GET_ITEM(names, i);
      const auto known = std::ranges::find(keywords_, name, [](auto& each) { return each.ptr(); });
      if (known == keywords_.end()) throw TypeError("got an unexpected keyword argument");
      arguments.*kKeywords[known - keywords_.begin()].second = values[i];
    }
    return arguments;
  }

  py::object dispatcher_object_;
  Dispatcher& dispatcher_;
  py::function future_of_;
  py::dict profiler_;
  py::object is_profiling_ = interned("_is_profiler_enabled");
  py::object tracers_ = py::module_::import("bucketline._comm.tracers");
  py::object is_jit_tracing_ = tracers_.attr("is_jit_tracing");
  py::dict make_fx_globals_;
  py::object make_fx_tracer_;
  std::array<py::object, kKeywords.size()> keywords_;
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

py::object make_entry(const py::object& dispatcher, py::function future_of) {
  // CPython's way of storing a function of another signature.
  // NOLINTNEXTLINE(bugprone-casting-through-void)
  const auto function = reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(enter));
  static PyMethodDef definition = {"run", function, METH_FASTCALL | METH_KEYWORDS, nullptr};
  const py::capsule entry(new Entry(dispatcher, std::move(future_of)),
                          [](void* owned) { delete static_cast<Entry*>(owned); });
  PyObject* bound = PyCFunction_New(&definition, entry.ptr());
  if (bound == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(bound);
}

}  // namespace bucketline::bindings
