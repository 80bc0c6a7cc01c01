// A constraint's whole Lagrangian term on a ReLU MLP, as one sequence of jobs each way.
#pragma once

#include "jobs/dual.h"
#include "jobs/probes.h"
#include "programs/jacobian_tape.h"

namespace monofast {

// The hinge on the probes, and the other arrays that pass between the jobs. `place` sets all the
// pointers that lie in the tape; those to the network, the constraints and `t` are the caller's.
struct LagrangianTape {
  HingeForward hinge;
  bool holds_probes;  // only the forward pass needs them, and only if it draws them
  void *signed_width, *weights, *grad_hinge, *extent, *probes;

  DType acc() const { return acc_dtype(hinge.jacobian.network.dtype); }
  int n_multipliers() const { return hinge.constraints.groups * hinge.constraints.count; }

  void place(Workspace& tape) {
    const Network& network = hinge.jacobian.network;
    const int64_t rows = hinge.jacobian.rows;
    place_masks_and_flags(tape, hinge.jacobian, hinge.constraints);
    hinge.constraints.signed_width = signed_width = tape.take(hinge.constraints.count, acc());
    hinge.y = tape.take(rows * network.outputs(), acc());
    hinge.hinge = tape.take(n_multipliers(), acc());
    hinge.rates = tape.take(2 * int64_t{n_multipliers()}, acc());
    weights = tape.take(n_multipliers(), acc());
    grad_hinge = tape.take(n_multipliers(), acc());
    extent = tape.take(2 * int64_t{network.inputs()}, acc());
    // Last, so that the other arrays lie in the same places with and without them.
    probes = holds_probes ? tape.take(rows * network.inputs(), network.dtype) : nullptr;
  }
};

// Draws the probes unless they are given, takes their hinges, and sums those into the term.
struct LagrangianForward {
  LagrangianTape tape;
  const void* given_probes;  // [sources * probes, inputs] or null
  DrawProbes draw;           // without its results
  LagrangianTerm sum;        // without the hinges and their weights
};

inline void run(const Context& context, LagrangianForward program) {
  auto& [tape, given_probes, draw, sum] = program;
  draw.probes = tape.probes, draw.extent = tape.extent, draw.signed_width = tape.signed_width;
  tape.hinge.x = given_probes ? given_probes : tape.probes;
  sum.hinge = tape.hinge.hinge, sum.active = tape.hinge.rates, sum.weights = tape.weights;
  run(context, draw);
  run(context, tape.hinge);
  run(context, sum);
}

// Adds the pass to the accumulator, and writes the gradients of the network's parameters.
struct LagrangianBackward {
  LagrangianTape tape;
  RecordPass record;  // without what the forward pass made
};

inline void run(const Context& context, LagrangianBackward program) {
  auto& [tape, record] = program;
  HingeForward& hinge = tape.hinge;
  record.rows = hinge.jacobian.rows / hinge.constraints.groups;
  record.hinge = hinge.hinge, record.rates = hinge.rates, record.y = hinge.y;
  record.weights = tape.weights, record.extent = tape.extent, record.grad_hinge = tape.grad_hinge;
  run(context, record);
  run(context, HingeBackward{std::move(hinge.jacobian), hinge.constraints, tape.grad_hinge});
}

}  // namespace monofast
