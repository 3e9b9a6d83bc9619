// The module bucketline._core.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/request.h"
#include "bindings/errors.h"
#include "bindings/host_communicator.h"
#include "kernels/kernels.h"
#include "transport/mesh.h"

namespace py = pybind11;

namespace bucketline::bindings {
namespace {

template <typename Enum, size_t kCount>
Enum named(const std::array<std::string_view, kCount>& names, const std::string& wanted) {
  const auto found = std::ranges::find(names, wanted);
  if (found == names.end()) throw ValueError(text("unknown option '", wanted, "'"));
  return static_cast<Enum>(found - names.begin());
}

template <auto kField>
int number_of(const Request& request) {
  return static_cast<int>(request.*kField);
}

void bind_request(py::module_& module) {
  py::class_<Request>(module, "Request")
      .def(py::init([](const std::string& collective, const std::string& op,
                       const std::string& algorithm, const std::string& compression, int root,
                       int lane) {
        return Request{named<Collective>(kCollectiveNames, collective),
                       named<ReduceOp>(kOpNames, op),
                       named<Algorithm>(kAlgorithmNames, algorithm),
                       named<Compression>(kCompressionNames, compression),
                       root,
                       lane};
      }))
      .def_property_readonly("collective", number_of<&Request::collective>)
      .def_property_readonly("op", number_of<&Request::op>)
      .def_property_readonly("algorithm", number_of<&Request::algorithm>)
      .def_property_readonly("compression", number_of<&Request::compression>)
      .def_readonly("root", &Request::root)
      .def_readonly("lane", &Request::lane);
}

void bind_set_up(py::module_& module) {
  py::class_<Endpoint>(module, "Endpoint")
      .def(py::init())
      .def("listen_locally", &Endpoint::listen_locally)
      .def("listen_on", &Endpoint::listen_on)
      .def("close", &Endpoint::close);
  py::class_<Member>(module, "Member")
      .def(py::init<std::string, int, std::string, std::string, int>());
  py::class_<Roster>(module, "Roster").def(py::init<int, std::vector<Member>, Secret, int, bool>());
  module.def("can_share_memory", can_share_memory);
  module.def("is_on_this_host", is_on_this_host);
  module.def("interface_address", interface_address);
}

}  // namespace
}  // namespace bucketline::bindings

PYBIND11_MODULE(_core, module) {
  using namespace bucketline;
  bindings::translate_errors();
  bindings::bind_request(module);
  bindings::bind_set_up(module);
  bindings::bind_communicator(module);
  module.def("instruction_set", [] { return kernels().instruction_set; });
  module.attr("COMPILER") = BUCKETLINE_COMPILER;
}
