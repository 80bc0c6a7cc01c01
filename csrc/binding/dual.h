// Python entry points for the jobs of jobs/probes.h and jobs/dual.h. Their many tensors of equal
// shape come as named tuples and are read by name, so that no two can be swapped unnoticed.
#pragma once

#include "binding/call.h"
#include "jobs/dual.h"
#include "jobs/probes.h"

namespace monofast::binding {

// From a `DefaultRule` of monofast/ops/dual/rule.py.
inline DefaultRule read_rule(py::handle rule) {
  DefaultRule own;
#define MONOFAST_READ(name) own.name = MONOFAST_FIELD(rule, #name).cast<double>()
  MONOFAST_READ(first_mu), MONOFAST_READ(least_mu), MONOFAST_READ(high_mu), MONOFAST_READ(most_mu);
  MONOFAST_READ(least_t), MONOFAST_READ(most_t), MONOFAST_READ(full_force);
  MONOFAST_READ(rate), MONOFAST_READ(goal), MONOFAST_READ(least_spread);
  MONOFAST_READ(most_violating), MONOFAST_READ(most_violating_at_high_mu);
  MONOFAST_READ(least_spread_rate), MONOFAST_READ(least_violation_rate);
#undef MONOFAST_READ
  return own;
}

// From an `AccumulatorLayout` of monofast/ops/dual/accumulator.py, for arrays of these sizes.
inline AccumulatorLayout read_layout(py::handle layout, int64_t n_multipliers, int64_t outputs,
                                     int64_t inputs) {
  AccumulatorLayout at{small_size(n_multipliers, "mu"), small_size(outputs, "output_scale"),
                       small_size(inputs, "box")};
  at.size = small_size(MONOFAST_FIELD(layout, "size").cast<int64_t>(), "accumulator");
  const auto start = [&](py::handle field, int length) {
    const int offset = field.cast<int>();
    require(offset >= 0 && offset <= at.size - length, "layout", "exceeds the accumulator");
    return offset;
  };
#define MONOFAST_READ(name, length) at.name = start(MONOFAST_FIELD(layout, #name), length)
  MONOFAST_READ(upstream, 1), MONOFAST_READ(hinge, at.n_multipliers);
  MONOFAST_READ(active, at.n_multipliers), MONOFAST_READ(violating, at.n_multipliers);
  MONOFAST_READ(offset, at.outputs), MONOFAST_READ(square, at.outputs);
  MONOFAST_READ(minus_low, at.inputs), MONOFAST_READ(high, at.inputs);
  MONOFAST_READ(box_decay, 1), MONOFAST_READ(loss_scale, 1);
#undef MONOFAST_READ
  at.sums = at.minus_low;
  return at;
}

// Reads all but the results. `space` is a `ProbeSpace`, and `sources` lists names.
inline DrawProbes read_draw(Call& call, py::handle x, py::handle space, const Items& sources,
                            int n_probes) {
  const auto [rows, inputs] = shape_of<2>(x, "x");
  require(rows > 0, "x", "has no rows");
  require(sources.size() <= std::size(kSourceNames), "sources", "has too many entries");
  require(n_probes >= 0 && n_probes <= (1 << 28), "n_probes", "must be from 0 to 2^28");
  DrawProbes job{dtype_of(x), rows, small_size(inputs, "x")};
  const DType acc = acc_dtype(job.dtype);
  job.x = call.input(x, "x", job.dtype, rows * inputs);
  job.box = call.input(MONOFAST_FIELD(space, "box"), "box", acc, 2 * inputs);
  job.pinned =
      call.array<uint8_t>(MONOFAST_FIELD(space, "pinned"), "pinned", DType::kUInt8, inputs);
  job.counter = call.array<int64_t>(MONOFAST_FIELD(space, "counter"), "counter", DType::kInt64, 2);
  const py::handle features = MONOFAST_FIELD(space, "features"),
                   columns = MONOFAST_FIELD(space, "columns");
  job.n_features = small_size(numel_of(features), "features");
  job.features = call.array<int32_t>(features, "features", DType::kInt32, job.n_features);
  job.count = small_size(numel_of(columns), "columns");
  job.columns = call.array<int32_t>(columns, "columns", DType::kInt32, job.count);
  job.signs = call.array(MONOFAST_FIELD(space, "signs"), "signs", acc, job.count);
  for (size_t i = 0; i < sources.size(); ++i) {
    job.sources[job.n_sources++] =
        named<Source>(kSourceNames, sources[i].cast<std::string_view>(), "source");
  }
  job.n_probes = n_probes;
  return job;
}

inline void draw_probes(const Launch& launch, py::handle x, py::handle space, Items sources,
                        int n_probes, bool allow_missing, py::handle probes, py::handle extent,
                        py::handle signed_width) {
  Call call(launch, x);
  DrawProbes job = read_draw(call, x, space, sources, n_probes);
  job.allow_missing = allow_missing;
  const DType acc = acc_dtype(job.dtype);
  const int64_t inputs = job.inputs;
  job.probes = call.array(probes, "probes", job.dtype, inputs * job.n_sources * n_probes);
  job.extent = call.array(extent, "extent", acc, 2 * inputs);
  job.signed_width = call.array(signed_width, "signed_width", acc, job.count);
  call.run(job);
}

inline DType acc_dtype_of(py::handle tensor, const char* name) {
  const DType dtype = dtype_of(tensor);
  require(dtype == acc_dtype(dtype), name, "must be float32 or float64");
  return dtype;
}

// Reads all but what belongs to one pass. `multipliers` is a `Multipliers`.
inline LagrangianTerm read_term(Call& call, py::handle multipliers, double alpha, py::handle rule,
                                py::handle term) {
  const py::handle mu = MONOFAST_FIELD(multipliers, "mu");
  LagrangianTerm job{acc_dtype_of(mu, "mu"), small_size(numel_of(mu), "mu")};
  job.mu = call.input(mu, "mu", job.acc, job.n_multipliers);
  job.first_mu =
      call.input(MONOFAST_FIELD(multipliers, "first_mu"), "first_mu", job.acc, job.n_multipliers);
  job.t = call.input(MONOFAST_FIELD(multipliers, "t"), "t", job.acc, job.n_multipliers);
  job.alpha = alpha;
  job.rule.full_force =
      MONOFAST_FIELD(rule, "full_force").cast<double>();  // all that `weight` reads
  job.term = call.array(term, "term", job.acc, 1);
  return job;
}

inline void lagrangian_term(const Launch& launch, py::handle hinge, py::handle rates,
                            py::handle multipliers, double alpha, py::handle rule,
                            py::handle weights, py::handle term) {
  Call call(launch, hinge);
  LagrangianTerm job = read_term(call, multipliers, alpha, rule, term);
  job.hinge = call.input(hinge, "hinge", job.acc, job.n_multipliers);
  job.active = call.input(rates, "rates", job.acc, 2 * int64_t{job.n_multipliers});
  job.weights = call.array(weights, "weights", job.acc, job.n_multipliers);
  call.run(job);
}

// Reads all but what the forward pass made.
inline RecordPass read_record(Call& call, const AccumulatorLayout& at, DType acc,
                              py::handle upstream, py::handle scale, double box_decay,
                              py::handle accumulator) {
  RecordPass job{acc, at};
  job.upstream = call.input(upstream, "upstream", acc, 1);
  job.scale = call.input(scale, "output_scale", acc, 2 * int64_t{at.outputs});
  job.box_decay = box_decay;
  job.accumulator = call.array(accumulator, "accumulator", acc, at.size);
  return job;
}

inline void record_pass(const Launch& launch, py::handle upstream, py::handle hinge,
                        py::handle rates, py::handle y, py::handle extent, py::handle weights,
                        py::handle scale, double box_decay, py::handle accumulator,
                        py::handle layout, py::handle grad_hinge) {
  Call call(launch, upstream);
  const auto [rows, outputs] = shape_of<2>(y, "y");
  const AccumulatorLayout at =
      read_layout(layout, numel_of(weights), outputs, numel_of(extent) / 2);
  RecordPass job = read_record(call, at, acc_dtype_of(weights, "weights"), upstream, scale,
                               box_decay, accumulator);
  job.rows = rows / shape_of<2>(weights, "weights")[0];
  job.weights = call.input(weights, "weights", job.acc, at.n_multipliers);
  job.hinge = call.input(hinge, "hinge", job.acc, at.n_multipliers);
  job.rates = call.input(rates, "rates", job.acc, 2 * int64_t{at.n_multipliers});
  job.y = call.input(y, "y", job.acc, rows * outputs);
  job.extent = call.input(extent, "extent", job.acc, 2 * int64_t{at.inputs});
  job.grad_hinge = call.array(grad_hinge, "grad_hinge", job.acc, at.n_multipliers);
  call.run(job);
}

// `state` is a `StepState`, and `settings` a `StepSettings`.
inline void dual_step(const Launch& launch, py::handle accumulator, py::handle layout,
                      py::handle state, py::handle settings, py::handle rule,
                      py::handle found_inf) {
  Call call(launch, accumulator);
  const py::handle mu = MONOFAST_FIELD(state, "mu"), scale = MONOFAST_FIELD(state, "output_scale");
  const py::handle box = MONOFAST_FIELD(state, "box"), outputs = MONOFAST_FIELD(state, "outputs");
  DualStep job{acc_dtype_of(mu, "mu"),
               read_layout(layout, numel_of(mu), numel_of(scale) / 2, numel_of(box) / 2)};
  const AccumulatorLayout& at = job.layout;
  job.count = small_size(numel_of(outputs), "outputs");
  job.outputs = call.array<int32_t>(outputs, "outputs", DType::kInt32, job.count);
  job.pinned =
      call.array<uint8_t>(MONOFAST_FIELD(state, "pinned"), "pinned", DType::kUInt8, at.inputs);
  job.free = call.array<uint8_t>(MONOFAST_FIELD(state, "free"), "free", DType::kUInt8, at.inputs);
  job.found_inf = call.optional<float>(found_inf, "found_inf", DType::kFloat32, 1);
  job.alpha = MONOFAST_FIELD(settings, "alpha").cast<double>();
  job.dual_lr = MONOFAST_FIELD(settings, "dual_lr").cast<double>();
  job.t_given = MONOFAST_FIELD(settings, "t_given").cast<double>();
  job.t_lr = MONOFAST_FIELD(settings, "t_lr").cast<double>();
  job.rule = read_rule(rule);
  const auto per_multiplier = [&](py::handle tensor, const char* name) {
    return call.optional_output(tensor, name, job.acc, at.n_multipliers);
  };
  job.mu = per_multiplier(mu, "mu");
  job.first_mu = per_multiplier(MONOFAST_FIELD(state, "first_mu"), "first_mu");
  job.t = per_multiplier(MONOFAST_FIELD(state, "t"), "t");
  job.violation_rate = per_multiplier(MONOFAST_FIELD(state, "violation_rate"), "violation_rate");
  job.scale = call.array(scale, "output_scale", job.acc, 2 * int64_t{at.outputs});
  job.box = call.array(box, "box", job.acc, 2 * int64_t{at.inputs});
  job.counter = call.array<int64_t>(MONOFAST_FIELD(state, "counter"), "counter", DType::kInt64, 2);
  job.accumulator = call.array(accumulator, "accumulator", job.acc, at.size);
  call.run(job);
}

inline void bind_dual(py::module_& module) {
  module.def("draw_probes", draw_probes);
  module.def("lagrangian_term", lagrangian_term);
  module.def("record_pass", record_pass);
  module.def("dual_step", dual_step);
}

}  // namespace monofast::binding
