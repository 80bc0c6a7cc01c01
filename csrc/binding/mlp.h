// Python entry points for the jobs of jobs/network.h. A forward pass with no tape saves nothing.
#pragma once

#include "binding/network.h"
#include "programs/jacobian_tape.h"

namespace monofast::binding {

// Reads all but the masks.
inline Jacobian read_jacobian(Call& call, Network network, int64_t rows, py::handle features) {
  const int count = small_size(numel_of(features), "features");
  return {std::move(network), rows, count,
          call.array<int32_t>(features, "features", DType::kInt32, count), nullptr};
}

// Reads all but the active flags.
inline Constraints read_constraints(Call& call, const Jacobian& jacobian, int groups,
                                    py::handle constraint_of_partial, py::handle signs) {
  const int count = small_size(numel_of(signs), "signs");
  small_size(int64_t{groups} * count, "the number of multipliers");
  require(jacobian.rows % groups == 0, "x", "does not split into equal groups");
  const int64_t partials = int64_t{jacobian.network.outputs()} * jacobian.n_features;
  return {groups, count,
          call.array<int32_t>(constraint_of_partial, "constraints", DType::kInt32, partials),
          call.input(signs, "signs", acc_dtype(jacobian.network.dtype), count), nullptr};
}

// The partials have a tape for no constraints.
inline int64_t jacobian_tape_bytes(int64_t rows, const std::vector<int>& widths, int constraints) {
  Jacobian jacobian{network_of_widths(DType::kFloat32, widths), rows};
  Constraints flags{1, constraints};
  return lay_out(nullptr, [&](Workspace& tape) { place_masks_and_flags(tape, jacobian, flags); });
}

inline void partials_forward(const Launch& launch, Items parameters, Items activations,
                             py::handle x, py::handle features, py::handle partials,
                             py::handle tape) {
  Call call(launch, x);
  const int64_t rows = rows_of<2>(x, "x");
  PartialsForward job{read_jacobian(call, read_mlp(call, parameters, activations), rows, features)};
  if (!tape.is_none()) read_tape(call, tape, [&](Workspace& to) { place_masks(to, job.jacobian); });
  const Network& network = job.jacobian.network;
  job.x = call.input(x, "x", network.dtype, rows * network.inputs());
  job.partials = call.array(partials, "partials", network.dtype,
                            rows * network.outputs() * job.jacobian.n_features);
  call.run(job);
}

inline void partials_backward(const Launch& launch, Items parameters, Items activations,
                              py::handle features, py::handle tape, py::handle upstream,
                              Items grads) {
  Call call(launch, upstream);
  const int64_t rows = rows_of<3>(upstream, "upstream");
  PartialsBackward job{
      read_jacobian(call, read_mlp(call, parameters, activations, grads), rows, features)};
  read_tape(call, tape, [&](Workspace& from) { place_masks(from, job.jacobian); });
  const Network& network = job.jacobian.network;
  job.upstream = call.input(upstream, "upstream", network.dtype,
                            rows * network.outputs() * job.jacobian.n_features);
  call.run(job);
}

inline void hinge_forward(const Launch& launch, Items parameters, Items activations, py::handle x,
                          py::handle features, py::handle constraint_of_partial, py::handle signs,
                          py::handle t, py::handle hinge, py::handle rates, py::handle tape) {
  Call call(launch, x);
  const int64_t rows = rows_of<2>(x, "x");
  HingeForward job{read_jacobian(call, read_mlp(call, parameters, activations), rows, features)};
  job.constraints = read_constraints(call, job.jacobian, 1, constraint_of_partial, signs);
  if (!tape.is_none()) {
    read_tape(call, tape,
              [&](Workspace& to) { place_masks_and_flags(to, job.jacobian, job.constraints); });
  }
  const Network& network = job.jacobian.network;
  const DType acc = acc_dtype(network.dtype);
  const int64_t count = job.constraints.count;
  job.x = call.input(x, "x", network.dtype, rows * network.inputs());
  job.t = call.input(t, "t", acc, count);
  job.hinge = call.array(hinge, "hinge", acc, count);
  job.rates = call.optional(rates, "rates", acc, 2 * count);
  call.run(job);
}

inline void hinge_backward(const Launch& launch, Items parameters, Items activations, int64_t rows,
                           py::handle features, py::handle constraint_of_partial, py::handle signs,
                           py::handle tape, py::handle upstream, Items grads) {
  Call call(launch, upstream);
  require(rows > 0, "rows", "must be positive");
  HingeBackward job{
      read_jacobian(call, read_mlp(call, parameters, activations, grads), rows, features)};
  job.constraints = read_constraints(call, job.jacobian, 1, constraint_of_partial, signs);
  read_tape(call, tape,
            [&](Workspace& from) { place_masks_and_flags(from, job.jacobian, job.constraints); });
  job.upstream = call.input(upstream, "upstream", acc_dtype(job.jacobian.network.dtype),
                            job.constraints.count);
  call.run(job);
}

inline void mlp_forward(const Launch& launch, Items parameters, Items activations, py::handle x,
                        py::handle y) {
  Call call(launch, x);
  MlpForward job{read_mlp(call, parameters, activations), rows_of<2>(x, "x")};
  job.x = call.input(x, "x", job.network.dtype, job.rows * job.network.inputs());
  job.y = call.array(y, "y", job.network.dtype, job.rows * job.network.outputs());
  call.run(job);
}

inline void mlp_backward(const Launch& launch, Items parameters, Items activations, py::handle x,
                         py::handle upstream, py::handle grad_x, Items grads) {
  Call call(launch, x);
  MlpBackward job{read_mlp(call, parameters, activations, grads), rows_of<2>(x, "x")};
  const DType dtype = job.network.dtype;
  job.x = call.input(x, "x", dtype, job.rows * job.network.inputs());
  job.upstream = call.input(upstream, "upstream", dtype, job.rows * job.network.outputs());
  job.grad_x = call.optional_output(grad_x, "grad_x", dtype, job.rows * job.network.inputs());
  call.run(job);
}

inline void bind_mlp(py::module_& module) {
  module.def("jacobian_tape_bytes", jacobian_tape_bytes);
  module.def("partials_forward", partials_forward);
  module.def("partials_backward", partials_backward);
  module.def("hinge_forward", hinge_forward);
  module.def("hinge_backward", hinge_backward);
  module.def("mlp_forward", mlp_forward);
  module.def("mlp_backward", mlp_backward);
}

}  // namespace monofast::binding
