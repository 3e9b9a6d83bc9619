// The module bucketline._cuda. It makes a GPU's path, which _core's dispatcher then calls.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <map>
#include <tuple>
#include <utility>
#include <vector>

#include "bindings/errors.h"
#include "cuda/communicator.h"

namespace py = pybind11;

namespace bucketline::bindings {
namespace {

using Listener = std::function<void(const char*, bool, const std::string&)>;

const char* route_name(std::optional<cuda::SlotKind> slots) {
  if (!slots) return "nccl";
  return slots == cuda::SlotKind::kDevice ? "device slots" : "host slots";
}

py::capsule open_path(const std::pair<py::capsule, py::capsule>& host, int rank,
                      std::vector<int> hosts, int lanes, double timeout, int device,
                      const std::string& transport, bool over_tcp, bool tries_device_slots,
                      const std::string& nccl_path, std::string nccl_host, bool orders_launches,
                      cuda::Exchange exchange, Listener listener, cuda::Communicator::Warn warn) {
  using enum cuda::TransportChoice;
  const Topology topology{rank, std::move(hosts)};
  const std::map<std::string, cuda::TransportChoice> choices = {
      {"auto", kAuto}, {"nccl", kNccl}, {"peer", kPeer}};
  cuda::Settings settings{
      .device = device,
      .topology = topology,
      .lanes = lanes,
      .timeout = timeout,
      .transport = choices.at(transport),
      .first_slots = tries_device_slots ? cuda::SlotKind::kDevice : cuda::SlotKind::kHost,
      .nccl_host = std::move(nccl_host),
      .orders_launches = orders_launches,
      .over_tcp = over_tcp};
  cuda::nccl::Api api{};
  try {
    api = cuda::nccl::load(nccl_path);
  } catch (const Error& error) {
    if (settings.transport == kNccl) throw;
    settings.lack_of_nccl = error.what();
  }
  const auto report = [tell = std::move(listener)](const cuda::Router::Report& news) {
    tell(route_name(news.slots), news.nccl_serves, news.fallback_cause);
  };
  Path* path = new cuda::Communicator(settings, api, *host.first.get_pointer<Supervisor>(),
                                      *host.second.get_pointer<Proxy>(), std::move(exchange),
                                      report, std::move(warn));
  return {path, "bucketline.Path", [](void* owned) { delete static_cast<Path*>(owned); }};
}

std::tuple<int, int, int> nccl_version(const std::string& path) {
  int code = 0;
  cuda::nccl::load(path).get_version(&code);
  return {code / 10000, code / 100 % 100, code % 100};
}

std::pair<int, int> cuda_version(int code) {
  return {code / 1000, code % 1000 / 10};
}

// The newest CUDA that the driver runs, or zeros if there is no driver.
std::pair<int, int> driver_version() {
  int code = 0;
  cudaDriverGetVersion(&code);
  return cuda_version(code);
}

}  // namespace
}  // namespace bucketline::bindings

PYBIND11_MODULE(_cuda, module) {
  using namespace bucketline::bindings;
  translate_errors();
  module.attr("ARCHITECTURES") = BUCKETLINE_ARCHITECTURES;
  module.attr("CUDA_VERSION") = cuda_version(CUDART_VERSION);
  module.def("driver_version", driver_version);
  module.def("nccl_version", nccl_version);
  module.def("open_path", open_path, py::kw_only(), py::arg("host"), py::arg("rank"),
             py::arg("hosts"), py::arg("lanes"), py::arg("timeout"), py::arg("device"),
             py::arg("transport"), py::arg("over_tcp"), py::arg("tries_device_slots"),
             py::arg("nccl_path"), py::arg("nccl_host"), py::arg("orders_launches"),
             py::arg("exchange"), py::arg("listener"), py::arg("warn"));
}
