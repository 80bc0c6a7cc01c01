// Python entry points for the programs of programs/lagrangian.h.
#pragma once

#include "binding/dual.h"
#include "binding/mlp.h"
#include "programs/lagrangian.h"

namespace monofast::binding {

// `rows` counts the probes of all sources.
inline int64_t lagrangian_tape_bytes(int64_t rows, const std::vector<int>& widths, py::handle dtype,
                                     int sources, int constraints, bool holds_probes) {
  LagrangianTape tape{
      {{network_of_widths(floating_dtype(dtype), widths), rows}, {sources, constraints}},
      holds_probes};
  return lay_out(nullptr, [&](Workspace& workspace) { tape.place(workspace); });
}

inline LagrangianTape read_lagrangian_tape(Call& call, Network network, int sources, int n_probes,
                                           py::handle features, py::handle constraint_of_partial,
                                           py::handle signs, bool holds_probes, py::handle tensor) {
  const int64_t rows = int64_t{small_size(sources, "sources")} * small_size(n_probes, "n_probes");
  LagrangianTape tape{{read_jacobian(call, std::move(network), rows, features)}, holds_probes};
  HingeForward& hinge = tape.hinge;
  hinge.constraints = read_constraints(call, hinge.jacobian, sources, constraint_of_partial, signs);
  read_tape(call, tensor, [&](Workspace& workspace) { tape.place(workspace); });
  return tape;
}

// `probes` is None, or `n_probes` points for each source in turn.
inline void lagrangian_forward(const Launch& launch, Items parameters, Items activations,
                               py::handle x, py::handle probes, py::handle space,
                               py::handle constraint_of_partial, py::handle multipliers,
                               Items sources, int n_probes, double alpha, py::handle rule,
                               py::handle term, py::handle tape) {
  Call call(launch, x);
  const bool draws = probes.is_none();
  LagrangianForward program{
      read_lagrangian_tape(call, read_mlp(call, parameters, activations), sources.size(), n_probes,
                           MONOFAST_FIELD(space, "features"), constraint_of_partial,
                           MONOFAST_FIELD(space, "signs"), draws, tape)};
  const Jacobian& jacobian = program.tape.hinge.jacobian;
  const DType dtype = jacobian.network.dtype;
  const int inputs = jacobian.network.inputs();
  program.given_probes = call.optional_input(probes, "probes", dtype, jacobian.rows * inputs);
  program.draw = read_draw(call, x, space, sources, draws ? n_probes : 0);
  require(program.draw.dtype == dtype && program.draw.inputs == inputs, "x", "does not fit");
  program.sum = read_term(call, multipliers, alpha, rule, term);
  require(program.sum.acc == program.tape.acc(), "mu", "has the wrong dtype");
  require(program.sum.n_multipliers == program.tape.n_multipliers(), "mu", "has the wrong size");
  program.tape.hinge.t = program.sum.t;
  call.run(program);
}

inline void lagrangian_backward(const Launch& launch, Items parameters, Items activations,
                                py::handle features, py::handle constraint_of_partial,
                                py::handle signs, int sources, int n_probes, py::handle tape,
                                py::handle scale, double box_decay, py::handle accumulator,
                                py::handle layout, py::handle upstream, Items grads) {
  Call call(launch, upstream);
  LagrangianBackward program{
      read_lagrangian_tape(call, read_mlp(call, parameters, activations, grads), sources, n_probes,
                           features, constraint_of_partial, signs, false, tape)};
  const Network& network = program.tape.hinge.jacobian.network;
  const AccumulatorLayout at =
      read_layout(layout, program.tape.n_multipliers(), network.outputs(), network.inputs());
  program.record =
      read_record(call, at, program.tape.acc(), upstream, scale, box_decay, accumulator);
  call.run(program);
}

inline void bind_lagrangian(py::module_& module) {
  module.def("lagrangian_tape_bytes", lagrangian_tape_bytes);
  module.def("lagrangian_forward", lagrangian_forward);
  module.def("lagrangian_backward", lagrangian_backward);
}

}  // namespace monofast::binding
