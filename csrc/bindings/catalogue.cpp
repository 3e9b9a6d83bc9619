#include "bindings/catalogue.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "bindings/names.h"
#include "call/codec_format.h"
#include "host/tuning.h"
#include "schedule/model.h"

namespace py = pybind11;

namespace bucketline::bindings {
namespace {

// Those that have a form with the property.
py::tuple algorithms_with(bool Form::* property) {
  py::list names;
  for (const std::string_view own : kAlgorithmNames) {
    const auto has_it = [&](const Form& form) {
      return name(form.algorithm) == own && form.*property;
    };
    if (std::ranges::any_of(forms(), has_it)) names.append(own);
  }
  return {names};
}

std::string_view compressing_algorithm(const std::string& requested, int ranks, int hosts) {
  const Shape shape{.ranks = ranks, .hosts = hosts, .most = (ranks + hosts - 1) / hosts};
  return name(compressing_form(named<Algorithm>(kAlgorithmNames, requested), shape).algorithm);
}

double all_reduce_seconds(const std::string& algorithm, size_t bytes, int ranks, int per_host,
                          std::pair<double, double> between, std::pair<double, double> within) {
  const Shape shape{.ranks = ranks,
                    .hosts = (ranks + per_host - 1) / per_host,
                    .most = per_host,
                    .fewest = (ranks - 1) % per_host + 1};
  const Link link =
      described_link(shape, {between.first, between.second}, {within.first, within.second});
  const Request request{.algorithm = named<Algorithm>(kAlgorithmNames, algorithm)};
  return choose(request, bytes, shape, link).seconds;
}

}  // namespace

void bind_catalogue(py::module_& module) {
  module.attr("COLLECTIVES") = py::tuple(py::cast(kCollectiveNames));
  module.attr("OPS") = py::tuple(py::cast(kOpNames));
  module.attr("ALGORITHMS") = py::tuple(py::cast(kAlgorithmNames));
  module.attr("FIXED_ORDER_ALGORITHMS") = algorithms_with(&Form::fixed_order);
  module.attr("HALVING_ALGORITHMS") = algorithms_with(&Form::has_halves);
  module.attr("COMPRESSING_ALGORITHMS") = algorithms_with(&Form::compresses);

  py::class_<CodecFormat>(module, "CodecFormat")
      .def_readonly("element_bits", &CodecFormat::element_bits)
      .def_readonly("scale_bytes", &CodecFormat::scale_bytes)
      .def_readonly("rounding", &CodecFormat::rounding);
  const py::dict codecs;
  for (size_t number = 1; number < kCompressionNames.size(); ++number) {
    codecs[py::cast(kCompressionNames[number])] = format_of(static_cast<Compression>(number));
  }
  module.attr("CODECS") = codecs;
  module.attr("CELL_ELEMENTS") = kCellElements;

  module.def("compressing_algorithm", compressing_algorithm);
  module.def("all_reduce_seconds", all_reduce_seconds);
}

}  // namespace bucketline::bindings
