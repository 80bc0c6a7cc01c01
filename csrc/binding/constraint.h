// Python entry points for the jobs of jobs/probes.h and jobs/dual.h.
#pragma once

#include "binding/call.h"
#include "jobs/dual.h"
#include "jobs/probes.h"

namespace monofast::binding {

// Reads all but the results.
inline DrawProbes read_draw(Call& call, py::handle x, py::handle box, py::handle pinned,
                            py::handle counter, py::handle features, py::handle columns,
                            py::handle signs, const std::vector<int>& sources, int n_probes) {
  const auto [rows, inputs] = shape_of<2>(x, "x");
  require(rows > 0, "x", "has no rows");
  require(sources.size() <= 3, "sources", "has more than three entries");
  require(n_probes >= 0 && n_probes <= (1 << 28), "n_probes", "must be from 0 to 2^28");
  DrawProbes job{dtype_of(x), rows, small_size(inputs, "x")};
  const DType real = real_dtype(job.dtype);
  job.x = call.input(x, "x", job.dtype, rows * inputs);
  job.box = call.input(box, "box", real, 2 * inputs);
  job.pinned = call.array<uint8_t>(pinned, "pinned", DType::kUInt8, inputs);
  job.counter = call.array<int64_t>(counter, "counter", DType::kInt64, 2);
  job.n_features = small_size(numel_of(features), "features");
  job.features = call.array<int32_t>(features, "features", DType::kInt32, job.n_features);
  job.count = small_size(numel_of(columns), "columns");
  job.columns = call.array<int32_t>(columns, "columns", DType::kInt32, job.count);
  job.signs = call.array(signs, "signs", real, job.count);
  for (int source : sources) job.sources[job.n_sources++] = static_cast<Source>(source);
  job.n_probes = n_probes;
  return job;
}

inline void draw_probes(const Launch& launch, py::handle x, py::handle box, py::handle pinned,
                        py::handle counter, py::handle features, py::handle columns,
                        py::handle signs, const std::vector<int>& sources, int n_probes,
                        bool allow_missing, py::handle probes, py::handle extent, py::handle gain) {
  Call call(launch, x);
  DrawProbes job =
      read_draw(call, x, box, pinned, counter, features, columns, signs, sources, n_probes);
  job.allow_missing = allow_missing;
  const DType real = real_dtype(job.dtype);
  const int64_t inputs = job.inputs;
  job.probes = call.array(probes, "probes", job.dtype, inputs * job.n_sources * n_probes);
  job.extent = call.array(extent, "extent", real, 2 * inputs);
  job.gain = call.array(gain, "gain", real, job.count);
  call.run(job);
}

inline DType real_dtype_of(py::handle tensor, const char* name) {
  const DType dtype = dtype_of(tensor);
  require(dtype == real_dtype(dtype), name, "must be float32 or float64");
  return dtype;
}

// `range` is any [2, inputs] tensor.
inline LedgerLayout read_layout(py::handle mu, py::handle scale, py::handle range) {
  return {small_size(numel_of(mu), "mu"), small_size(numel_of(scale) / 2, "scale"),
          small_size(numel_of(range) / 2, "box")};
}

// Reads all but what belongs to one pass.
inline LagrangianTerm read_term(Call& call, py::handle mu, py::handle first_mu, py::handle t,
                                double alpha, py::handle term) {
  LagrangianTerm job{real_dtype_of(mu, "mu"), small_size(numel_of(mu), "mu")};
  job.mu = call.input(mu, "mu", job.real, job.cells);
  job.first_mu = call.input(first_mu, "first_mu", job.real, job.cells);
  job.t = call.input(t, "t", job.real, job.cells);
  job.alpha = alpha;
  job.term = call.array(term, "term", job.real, 1);
  return job;
}

inline void lagrangian_term(const Launch& launch, py::handle hinge, py::handle rates, py::handle mu,
                            py::handle first_mu, py::handle t, double alpha, py::handle weights,
                            py::handle term) {
  Call call(launch, hinge);
  LagrangianTerm job = read_term(call, mu, first_mu, t, alpha, term);
  job.hinge = call.input(hinge, "hinge", job.real, job.cells);
  job.active = call.input(rates, "rates", job.real, 2 * job.cells);
  job.weights = call.array(weights, "weights", job.real, job.cells);
  call.run(job);
}

// Reads all but what the forward pass made.
inline RecordPass read_record(Call& call, const LedgerLayout& at, DType real, py::handle upstream,
                              py::handle scale, double box_decay, py::handle ledger) {
  RecordPass job{real, at};
  job.upstream = call.input(upstream, "upstream", real, 1);
  job.scale = call.input(scale, "scale", real, 2 * at.outputs);
  job.box_decay = box_decay;
  job.ledger = call.array(ledger, "ledger", real, at.size());
  return job;
}

inline void record_pass(const Launch& launch, py::handle upstream, py::handle hinge,
                        py::handle rates, py::handle y, py::handle extent, py::handle weights,
                        py::handle scale, double box_decay, py::handle ledger,
                        py::handle grad_hinge) {
  Call call(launch, upstream);
  const LedgerLayout at = read_layout(weights, scale, extent);
  RecordPass job =
      read_record(call, at, real_dtype_of(weights, "weights"), upstream, scale, box_decay, ledger);
  const int64_t rows = shape_of<2>(y, "y")[0];
  job.rows = rows / shape_of<2>(weights, "weights")[0];
  job.weights = call.input(weights, "weights", job.real, at.cells);
  job.hinge = call.input(hinge, "hinge", job.real, at.cells);
  job.rates = call.input(rates, "rates", job.real, 2 * at.cells);
  job.y = call.input(y, "y", job.real, rows * at.outputs);
  job.extent = call.input(extent, "extent", job.real, 2 * at.inputs);
  job.grad_hinge = call.array(grad_hinge, "grad_hinge", job.real, at.cells);
  call.run(job);
}

inline void dual_step(const Launch& launch, py::handle ledger, py::handle mu, py::handle t,
                      py::handle first_mu, py::handle violation_rate, py::handle scale,
                      py::handle box, py::handle counter, py::handle outputs, py::handle pinned,
                      py::handle free, py::handle found_inf, double alpha, double dual_lr,
                      double t_given, double t_lr) {
  Call call(launch, ledger);
  DualStep job{real_dtype_of(mu, "mu"), read_layout(mu, scale, box)};
  const LedgerLayout& at = job.layout;
  job.count = small_size(numel_of(outputs), "outputs");
  job.outputs = call.array<int32_t>(outputs, "outputs", DType::kInt32, job.count);
  job.pinned = call.array<uint8_t>(pinned, "pinned", DType::kUInt8, at.inputs);
  job.free = call.array<uint8_t>(free, "free", DType::kUInt8, at.inputs);
  job.found_inf = call.optional<float>(found_inf, "found_inf", DType::kFloat32, 1);
  job.alpha = alpha, job.dual_lr = dual_lr, job.t_given = t_given, job.t_lr = t_lr;
  job.mu = call.optional_output(mu, "mu", job.real, at.cells);
  job.t = call.optional_output(t, "t", job.real, at.cells);
  job.first_mu = call.optional_output(first_mu, "first_mu", job.real, at.cells);
  job.violation_rate = call.optional_output(violation_rate, "violation_rate", job.real, at.cells);
  job.scale = call.array(scale, "scale", job.real, 2 * at.outputs);
  job.box = call.array(box, "box", job.real, 2 * at.inputs);
  job.counter = call.array<int64_t>(counter, "counter", DType::kInt64, 2);
  job.ledger = call.array(ledger, "ledger", job.real, at.size());
  call.run(job);
}

inline void bind_constraint(py::module_& module) {
  module.def("draw_probes", draw_probes);
  module.def("lagrangian_term", lagrangian_term);
  module.def("record_pass", record_pass);
  module.def("dual_step", dual_step);
  module.def("ledger_sizes", [](int cells, int outputs, int inputs) {
    const LedgerLayout at{cells, outputs, inputs};
    return std::pair(at.sums(), at.size() - at.sums());
  });
}

}  // namespace monofast::binding
