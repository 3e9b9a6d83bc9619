#include "bindings/tensors.h"

#include <dlpack.h>

#include <optional>
#include <string>

#include "base/error.h"
#include "call/overlap.h"

namespace py = pybind11;

namespace bucketline::bindings {
namespace {

// Borrowed for the life of the process, like the module that they come from.
struct Torch {
  PyTypeObject* tensor;
  PyTypeObject* parameter;
  const DLPackExchangeAPI* api;
};

Torch find_torch() {
  const py::module_ torch = py::module_::import("torch");
  const py::object tensor = torch.attr("Tensor");
  const py::object exchange = py::getattr(tensor, "__dlpack_c_exchange_api__", py::none());
  const auto* api = py::isinstance<py::capsule>(exchange)
                        ? py::capsule(exchange).get_pointer<DLPackExchangeAPI>()
                        : nullptr;
  if (api == nullptr || api->header.version.major != DLPACK_MAJOR_VERSION ||
      api->dltensor_from_py_object_no_sync == nullptr) {
    throw Error(
        text("torch ", std::string(py::str(torch.attr("__version__"))),
             " lacks the DLPack 1 exchange interface; Bucketline needs torch 2.11 or later"));
  }
  return {reinterpret_cast<PyTypeObject*>(tensor.ptr()),
          reinterpret_cast<PyTypeObject*>(torch.attr("nn").attr("Parameter").ptr()), api};
}

const Torch& torch() {
  // Not a guarded static: importing may release the GIL, and a second thread would then deadlock.
  static Torch found{};
  if (found.api == nullptr) found = find_torch();
  return found;
}

std::optional<DType> dtype_of(const DLTensor& tensor) {
  const auto is = [&](DLDataTypeCode code, int bits) {
    return tensor.dtype.code == code && tensor.dtype.bits == bits;
  };
  if (is(kDLFloat, 32)) return DType::kFloat32;
  if (is(kDLFloat, 16)) return DType::kFloat16;
  if (is(kDLBfloat, 16)) return DType::kBFloat16;
  if (is(kDLFloat, 64)) return DType::kFloat64;
  if (is(kDLComplex, 64)) return DType::kComplex64;
  if (is(kDLComplex, 128)) return DType::kComplex128;
  if (is(kDLInt, 8)) return DType::kInt8;
  if (is(kDLUInt, 8)) return DType::kUInt8;
  if (is(kDLInt, 16)) return DType::kInt16;
  if (is(kDLInt, 32)) return DType::kInt32;
  if (is(kDLInt, 64)) return DType::kInt64;
  if (is(kDLBool, 8)) return DType::kBool;
  return std::nullopt;
}

std::string show(py::handle tensor, const char* attribute) {
  return py::str(tensor.attr(attribute));
}

[[noreturn]] void refuse_kind(py::handle tensor) {
  throw TypeError(text("expected a dense tensor in CPU or CUDA memory; got a ",
                       Py_TYPE(tensor.ptr())->tp_name, " with layout ", show(tensor, "layout"),
                       " and dtype ", show(tensor, "dtype"), " on ", show(tensor, "device")));
}

// The tensor that has the memory. The hook's pending tensors wait for their values here.
py::object with_memory(py::handle tensor) {
  const Torch& types = torch();
  auto given = py::reinterpret_borrow<py::object>(tensor);
  if (Py_TYPE(tensor.ptr()) == types.tensor || Py_TYPE(tensor.ptr()) == types.parameter) {
    return given;
  }
  const py::handle plain(reinterpret_cast<PyObject*>(types.tensor));
  if (!py::isinstance(tensor, plain)) {
    throw TypeError(
        text("expected a tensor or a list of tensors; got ", Py_TYPE(tensor.ptr())->tp_name));
  }
  if (py::type::of(tensor).attr("__torch_dispatch__").is(plain.attr("__torch_dispatch__"))) {
    return given;
  }
  // Subclasses that intercept operators, such as DTensor, keep their data elsewhere.
  if (!py::hasattr(py::type::of(tensor), "_bucketline_awaited")) refuse_kind(tensor);
  return with_memory(tensor.attr("_bucketline_awaited")());
}

DLTensor describe(py::handle tensor) {
  const Torch& types = torch();
  DLTensor described;
  if (types.api->dltensor_from_py_object_no_sync(tensor.ptr(), &described) != 0) {
    PyErr_Clear();
    refuse_kind(tensor);
  }
  return described;
}

Span span_of(const DLTensor& tensor, DType dtype) {
  const auto dimensions = static_cast<size_t>(tensor.ndim);
  return Span::strided(static_cast<std::byte*>(tensor.data) + tensor.byte_offset, size_of(dtype),
                       {tensor.shape, dimensions}, {tensor.strides, dimensions});
}

bool overlaps_itself(const Span& span) {
  SpanList alone;
  alone.append(span);
  return has_overlap({&alone});
}

bool writes_output(const Request& request, int rank) {
  if (request.collective == Collective::kBroadcast) return request.root != rank;
  if (request.collective == Collective::kReduce) return request.root == rank;
  return request.collective != Collective::kSend;
}

class Reader {
 public:
  Reader(std::shared_ptr<TensorCopies>& copies, bool is_transfer)
      : copies_(copies), is_transfer_(is_transfer) {}

  void read(py::handle tensors, SpanList& spans, bool is_written) {
    if (!PyList_Check(tensors.ptr()) && !PyTuple_Check(tensors.ptr())) {
      read_one(tensors, spans, is_written);
      return;
    }
    for (const py::handle tensor : tensors) read_one(tensor, spans, is_written);
  }

  DType dtype() const { return dtype_; }
  int device() const { return is_transfer_ ? kHostDevice : device_; }

 private:
  void read_one(py::handle given, SpanList& spans, bool is_written) {
    const py::object tensor = with_memory(given);
    const DLTensor described = describe(tensor);
    const bool on_host =
        described.device.device_type == kDLCPU || described.device.device_type == kDLCUDAHost;
    if (!on_host && described.device.device_type != kDLCUDA) refuse_kind(tensor);
    const std::optional<DType> dtype = dtype_of(described);
    if (!dtype) throw TypeError(text("tensors of ", show(tensor, "dtype"), " are not supported"));
    const int device = on_host ? kHostDevice : described.device.device_id;
    if (!first_) {
      first_ = given;
      dtype_ = *dtype;
      device_ = device;
    } else if (*dtype != dtype_) {
      throw TypeError(text("the tensors of one call must share a dtype; got ", name(dtype_),
                           " and ", name(*dtype)));
    } else if (device != device_) {
      throw ValueError(text("the tensors of one call must share a device; got ",
                            show(first_, "device"), " and ", show(tensor, "device")));
    }
    Span span = span_of(described, dtype_);
    if (described.data == nullptr && span.bytes != 0) refuse_kind(tensor);
    const bool moves_to_host = is_transfer_ && !on_host;
    // A copy would hide an overlap, which the call must refuse.
    if (span.bytes != 0 && (moves_to_host || is_lazy_view(tensor, is_complex(dtype_))) &&
        !(is_written && overlaps_itself(span))) {
      if (!copies_) copies_ = std::make_shared<TensorCopies>();
      const py::handle copy = moves_to_host ? copies_->move_to_host(tensor, is_written)
                                            : copies_->resolve(tensor, is_written);
      span = span_of(describe(copy), dtype_);
    }
    spans.append(std::move(span));
  }

  std::shared_ptr<TensorCopies>& copies_;
  bool is_transfer_;
  py::handle first_;
  DType dtype_ = DType::kFloat32;
  int device_ = kHostDevice;
};

}  // namespace

py::object hold_storages(const HeldTensors& tensors) {
  static PyObject* const kMethod = PyUnicode_InternFromString("untyped_storage");
  py::list storages;
  for (const py::object& given : tensors) {
    if (given.is_none()) continue;
    for (const py::handle tensor : PyTuple_Check(given.ptr()) ? given : py::make_tuple(given)) {
      // What a gather or a scatter ignores can be anything.
      if (PyObject_TypeCheck(tensor.ptr(), torch().tensor) == 0) continue;
      storages.append(tensor.attr(kMethod)());
    }
  }
  return storages;
}

int read_tensors(const HeldTensors& tensors, int rank, Call& call,
                 std::shared_ptr<TensorCopies>& copies) {
  if (call.request.collective == Collective::kBarrier) return kHostDevice;
  const auto& [output, shards, residual] = tensors;
  const Collective collective = call.request.collective;
  Reader reader(copies, is_transfer(collective));
  // Only the root has a use for the whole of a gather or a scatter.
  const bool is_root = call.request.root == rank;
  if (collective != Collective::kGather || is_root) {
    reader.read(output, call.output, writes_output(call.request, rank));
  }
  if (is_sharded(collective) && (collective != Collective::kScatter || is_root)) {
    reader.read(shards, call.shards, false);
  }
  if (!residual.is_none()) reader.read(residual, call.residual, true);
  call.dtype = reader.dtype();
  return reader.device();
}

StreamHandle current_stream(int device) {
  StreamHandle stream = nullptr;
  if (torch().api->current_work_stream(kDLCUDA, device, &stream) != 0)
    throw py::error_already_set();
  return stream;
}

}  // namespace bucketline::bindings
