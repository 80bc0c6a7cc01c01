// Python entry points for the jobs of jobs/switch.h.
#pragma once

#include "binding/call.h"
#include "jobs/switch.h"

namespace monofast::binding {

// `shape` is (scale, leak, rate).
inline Activation<double> read_activation(int family, const std::array<double, 3>& shape) {
  require(family >= 0 && family <= static_cast<int>(Family::kSigmoid), "family", "is unknown");
  return {static_cast<Family>(family), shape[0], shape[1], shape[2]};
}

// (x, weight, bias, family, shape, on_output)
using SwitchArguments =
    std::tuple<py::handle, py::handle, py::handle, int, std::array<double, 3>, bool>;

inline Switch read_switch(Call& call, const SwitchArguments& arguments, py::handle saved) {
  const auto& [x, weight, bias, family, shape, on_output] = arguments;
  const auto [out, in] = shape_of<2>(weight, "weight");
  Switch layer{dtype_of(x), read_activation(family, shape), on_output, shape_of<2>(x, "x")[0]};
  require(layer.rows > 0, "x", "has no rows");
  layer.in = small_size(in, "weight");
  layer.out = small_size(out, "weight");
  layer.x = call.input(x, "x", layer.dtype, layer.rows * in);
  layer.weight = call.input(weight, "weight", layer.dtype, out * in);
  layer.bias = call.optional_input(bias, "bias", layer.dtype, out);
  if (on_output) layer.saved = call.optional(saved, "saved", DType::kUInt8, layer.saved_bytes());
  return layer;
}

inline void switch_forward(const Launch& launch, const SwitchArguments& arguments, py::handle y,
                           py::handle saved) {
  Call call(launch, y);
  SwitchForward job{read_switch(call, arguments, saved)};
  job.y = call.array(y, "y", job.layer.dtype, job.layer.rows * job.layer.out);
  call.run(job);
}

inline void switch_backward(const Launch& launch, const SwitchArguments& arguments,
                            py::handle saved, py::handle upstream, py::handle grad_x,
                            py::handle grad_weight, py::handle grad_bias) {
  Call call(launch, upstream);
  SwitchBackward job{read_switch(call, arguments, saved)};
  const Switch& layer = job.layer;
  require(layer.saved || !layer.on_output, "saved", "is missing");
  job.upstream = call.input(upstream, "upstream", layer.dtype, layer.rows * layer.out);
  job.grad_x = call.optional(grad_x, "grad_x", layer.dtype, layer.rows * layer.in);
  job.grad_weight =
      call.optional(grad_weight, "grad_weight", layer.dtype, int64_t{layer.out} * layer.in);
  job.grad_bias = call.optional(grad_bias, "grad_bias", layer.dtype, layer.out);
  call.run(job);
}

// Every array is a matrix; a pair is [rows, 2 * cols].
inline void switch_stage(const Launch& launch, int stage, int family,
                         const std::array<double, 3>& shape, py::handle single, py::handle pair,
                         py::handle result) {
  Call call(launch, result);
  require(stage >= 0 && stage <= static_cast<int>(Stage::kActivateOutput), "stage", "is unknown");
  SwitchStage job{static_cast<Stage>(stage), dtype_of(result), read_activation(family, shape)};
  const auto [rows, width] = shape_of<2>(result, "result");
  const int parts = job.gives_pair() ? 2 : 1;
  job.rows = rows;
  job.cols = width / parts;
  const int64_t size = job.rows * job.cols;
  require(size > 0, "result", "is empty");
  job.single = call.optional_input(single, "single", job.dtype, size);
  job.pair = call.optional_input(pair, "pair", job.dtype, 2 * size);
  job.result = call.array(result, "result", job.dtype, parts * size);
  call.run(job);
}

inline void bind_switch(py::module_& module) {
  module.def("switch_forward", switch_forward);
  module.def("switch_backward", switch_backward);
}

// For a device whose fused jobs leave large layers to the vendor's matrix product.
inline void bind_switch_stage(py::module_& module) { module.def("switch_stage", switch_stage); }

}  // namespace monofast::binding
