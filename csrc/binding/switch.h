// Python entry points for programs/switch_stack.h, and for the stages of jobs/switch.h.
#pragma once

#include "binding/network.h"
#include "programs/switch_stack.h"

namespace monofast::binding {

inline int64_t switch_tape_bytes(int64_t rows, const std::vector<int>& widths, py::handle dtype,
                                 const std::vector<std::string>& families,
                                 const std::vector<bool>& on_output, bool is_signed) {
  Network network = network_of_widths(floating_dtype(dtype), widths);
  require(on_output.size() == network.layers.size(), "on_output", "has the wrong length");
  for (size_t l = 0; l < on_output.size(); ++l) {
    network.layers[l].activation.family = named<Family>(kFamilyNames, families.at(l), "activation");
  }
  std::optional<SignedWeight> signs;
  if (is_signed) signs = SignedWeight{network.dtype, widths[0], widths[1]};
  SwitchStack stack(std::move(network), rows, on_output, signs, nullptr);
  return lay_out(nullptr, [&](Workspace& tape) { stack.place(tape); });
}

// `log_scale` is None unless the first layer is a signed one. `scaling` then lists the numbers of
// its `SignedColumns`: the rate, the offset, and the scales of constrained and of free columns.
inline SwitchStack read_stack(Call& call, Network network, const std::vector<bool>& on_output,
                              py::handle x, py::handle log_scale, py::handle signs,
                              const Items& scaling) {
  require(on_output.size() == network.layers.size(), "on_output", "has the wrong length");
  const int64_t rows = rows_of<2>(x, "x");
  const void* input = call.input(x, "x", network.dtype, rows * network.inputs());
  std::optional<SignedWeight> signed_weight;
  if (!log_scale.is_none()) {
    const Layer& first = network.layers[0];
    signed_weight = SignedWeight{network.dtype,
                                 first.in,
                                 first.out,
                                 first.weight,
                                 call.input(log_scale, "log_scale", network.dtype, first.in),
                                 call.array<int32_t>(signs, "signs", DType::kInt32, first.in),
                                 scaling[0].cast<double>(),
                                 scaling[1].cast<double>(),
                                 scaling[2].cast<double>(),
                                 scaling[3].cast<double>()};
  }
  return {std::move(network), rows, on_output, signed_weight, input};
}

// With no tape, it saves nothing.
inline void switch_forward(const Launch& launch, Items parameters, Items activations,
                           const std::vector<bool>& on_output, py::handle x, py::handle log_scale,
                           py::handle signs, Items scaling, py::handle y, py::handle tape) {
  Call call(launch, x);
  Network network = read_network(call, parameters, activations);
  void* result = call.array(y, "y", network.dtype, rows_of<2>(x, "x") * network.outputs());
  SwitchStack stack = read_stack(call, std::move(network), on_output, x, log_scale, signs, scaling);
  if (!tape.is_none()) read_tape(call, tape, [&](Workspace& to) { stack.place(to); });
  call.run(SwitchStackForward{&stack, !tape.is_none(), result});
}

inline void switch_backward(const Launch& launch, Items parameters, Items activations,
                            const std::vector<bool>& on_output, py::handle x, py::handle log_scale,
                            py::handle signs, Items scaling, py::handle tape, py::handle upstream,
                            py::handle grad_x, py::handle grad_log_scale, Items grads) {
  Call call(launch, x);
  Network network = read_network(call, parameters, activations, grads);
  const DType dtype = network.dtype;
  const int64_t rows = rows_of<2>(x, "x"), inputs = network.inputs(), outputs = network.outputs();
  SwitchStack stack = read_stack(call, std::move(network), on_output, x, log_scale, signs, scaling);
  read_tape(call, tape, [&](Workspace& from) { stack.place(from); });
  call.run(
      SwitchStackBackward{&stack, call.input(upstream, "upstream", dtype, rows * outputs),
                          call.optional_output(grad_x, "grad_x", dtype, rows * inputs),
                          call.optional_output(grad_log_scale, "grad_log_scale", dtype, inputs)});
}

// Every array is a matrix; a pair is [rows, 2 * cols].
inline void switch_stage(const Launch& launch, std::string_view stage, Items activation,
                         py::handle single, py::handle pair, py::handle result) {
  Call call(launch, result);
  SwitchStage job{named<Stage>(kStageNames, stage, "stage"), dtype_of(result),
                  read_activation(activation, 0)};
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
  module.def("switch_tape_bytes", switch_tape_bytes);
  module.def("switch_forward", switch_forward);
  module.def("switch_backward", switch_backward);
}

// For a device whose fused jobs leave large layers to the vendor's matrix product.
inline void bind_switch_stage(py::module_& module) { module.def("switch_stage", switch_stage); }

}  // namespace monofast::binding
