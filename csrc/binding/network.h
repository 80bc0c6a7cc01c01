// Python entry points for the jobs of jobs/network.h.
#pragma once

#include "binding/call.h"
#include "jobs/network.h"

namespace monofast::binding {

// `parameters` lists the weights and then the biases, and `grads`, for a backward job, a result for
// each of them.
inline Network read_network(Call& call, Items parameters, Items slopes, const Items& grads = {}) {
  const size_t depth = parameters.size() / 2;
  require(depth > 0, "parameters", "is empty");
  Network network{dtype_of(parameters[0]), {}};
  network.layers.reserve(depth);
  for (size_t l = 0; l < depth; ++l) {
    const py::handle weight = parameters[l];
    const auto [out, in] = shape_of<2>(weight, "weight");
    require(l == 0 || in == network.outputs(), "weight", "does not chain");
    Layer layer{};
    layer.in = small_size(in, "weight");
    layer.out = small_size(out, "weight");
    layer.weight = call.input(weight, "weight", network.dtype, out * in);
    layer.bias = call.optional_input(parameters[depth + l], "bias", network.dtype, out);
    layer.slope = l + 1 < depth ? slopes[l].cast<double>() : 1.0;
    if (grads) {
      layer.grad_weight = call.optional_output(grads[l], "grad_weight", network.dtype, out * in);
      layer.grad_bias = call.optional_output(grads[depth + l], "grad_bias", network.dtype, out);
    }
    network.layers.push_back(layer);
  }
  return network;
}

// The widths from input to output if the rows `x` and the parameters are ordinary tensors that fit
// together, and otherwise None. This lets the usual call skip `Chain.check`, which words the
// errors.
inline py::object ordinary_widths(py::handle x, Items parameters) {
  const size_t depth = parameters.size() / 2;
  const auto rows = ordinary_view_of(x);
  if (!rows || rows->rank != 2 || !rows->dtype() || rows->dtype() > DType::kFloat16)
    return py::none();
  const auto fitting = [&](py::handle tensor, int rank, int64_t last_size) {
    const auto view = ordinary_view_of(tensor);
    const bool fits = view && view->rank == rank && view->shape[rank - 1] == last_size &&
                      view->dtype() == rows->dtype() && view->device() == rows->device();
    return fits ? view : std::nullopt;
  };
  py::tuple widths(depth + 1);
  int64_t width = rows->shape[1];
  widths[0] = width;
  for (size_t l = 0; l < depth; ++l) {
    const auto weight = fitting(parameters[l], 2, width);
    if (!weight) return py::none();
    widths[l + 1] = width = weight->shape[0];
    const py::handle bias = parameters[depth + l];
    if (!bias.is_none() && !fitting(bias, 1, width)) return py::none();
  }
  return std::move(widths);
}

template <size_t Rank>
int64_t rows_of(py::handle tensor, const char* name) {
  const int64_t rows = shape_of<Rank>(tensor, name)[0];
  require(rows > 0, name, "has no rows");
  return rows;
}

// Reads all but the masks.
inline Jacobian read_jacobian(Call& call, Network network, int64_t rows, py::handle features) {
  const int count = small_size(numel_of(features), "features");
  return {std::move(network), rows, count,
          call.array<int32_t>(features, "features", DType::kInt32, count), nullptr};
}

inline int64_t mask_words(const Jacobian& jacobian) {
  return saved_rows(jacobian.rows) * jacobian.network.mask_words();
}

// Reads all but the active flags. `cells` is the number of groups times that of constraints.
inline Constraints read_constraints(Call& call, const Jacobian& jacobian, int64_t cells,
                                    py::handle slots, py::handle gain) {
  const int count = small_size(numel_of(gain), "gain"), groups = small_size(cells / count, "t");
  require(jacobian.rows % groups == 0, "x", "does not split into equal groups");
  const int64_t partials = int64_t{jacobian.network.outputs()} * jacobian.n_features;
  return {groups, count, call.array<int32_t>(slots, "slots", DType::kInt32, partials),
          call.input(gain, "gain", real_dtype(jacobian.network.dtype), count), nullptr};
}

// A hinge's tape holds the masks and then the active flags. It is one int64 tensor, since each
// tensor costs as much as a small kernel.
inline void read_tape(Call& call, py::handle tape, Jacobian& jacobian, Constraints& constraints) {
  const int64_t masks = mask_words(jacobian),
                flags = saved_rows(jacobian.rows) / 8 * constraints.count;
  jacobian.masks = call.array<uint64_t>(tape, "tape", DType::kInt64, masks + flags);
  constraints.active = reinterpret_cast<uint8_t*>(jacobian.masks + masks);
}

inline void partials_forward(const Launch& launch, Items parameters, Items slopes, py::handle x,
                             py::handle features, py::handle partials, py::handle masks) {
  Call call(launch, x);
  const int64_t rows = rows_of<2>(x, "x");
  PartialsForward job{read_jacobian(call, read_network(call, parameters, slopes), rows, features)};
  const Network& network = job.jacobian.network;
  job.jacobian.masks =
      call.optional<uint64_t>(masks, "masks", DType::kInt64, mask_words(job.jacobian));
  job.x = call.input(x, "x", network.dtype, rows * network.inputs());
  job.partials = call.array(partials, "partials", network.dtype,
                            rows * network.outputs() * job.jacobian.n_features);
  call.run(job);
}

inline void partials_backward(const Launch& launch, Items parameters, Items slopes,
                              py::handle features, py::handle masks, py::handle upstream,
                              Items grads) {
  Call call(launch, upstream);
  const int64_t rows = rows_of<3>(upstream, "upstream");
  PartialsBackward job{
      read_jacobian(call, read_network(call, parameters, slopes, grads), rows, features)};
  const Network& network = job.jacobian.network;
  job.jacobian.masks =
      call.array<uint64_t>(masks, "masks", DType::kInt64, mask_words(job.jacobian));
  job.upstream = call.input(upstream, "upstream", network.dtype,
                            rows * network.outputs() * job.jacobian.n_features);
  call.run(job);
}

inline void hinge_forward(const Launch& launch, Items parameters, Items slopes, py::handle x,
                          py::handle features, py::handle slots, py::handle gain, py::handle t,
                          bool save, py::handle hinge, py::handle tape, py::handle rates,
                          py::handle y) {
  Call call(launch, x);
  const int64_t rows = rows_of<2>(x, "x");
  HingeForward job{read_jacobian(call, read_network(call, parameters, slopes), rows, features)};
  job.constraints = read_constraints(call, job.jacobian, numel_of(t), slots, gain);
  if (save) read_tape(call, tape, job.jacobian, job.constraints);
  const Network& network = job.jacobian.network;
  const DType real = real_dtype(network.dtype);
  const int64_t cells = int64_t{job.constraints.groups} * job.constraints.count;
  job.x = call.input(x, "x", network.dtype, rows * network.inputs());
  job.t = call.input(t, "t", real, cells);
  job.hinge = call.array(hinge, "hinge", real, cells);
  job.rates = call.optional(rates, "rates", real, 2 * cells);
  job.y = call.optional(y, "y", real, rows * network.outputs());
  call.run(job);
}

inline void hinge_backward(const Launch& launch, Items parameters, Items slopes, int64_t rows,
                           py::handle features, py::handle slots, py::handle gain, py::handle tape,
                           py::handle upstream, Items grads) {
  Call call(launch, upstream);
  require(rows > 0, "rows", "must be positive");
  HingeBackward job{
      read_jacobian(call, read_network(call, parameters, slopes, grads), rows, features)};
  job.constraints = read_constraints(call, job.jacobian, numel_of(upstream), slots, gain);
  read_tape(call, tape, job.jacobian, job.constraints);
  job.upstream = call.input(upstream, "upstream", real_dtype(job.jacobian.network.dtype),
                            int64_t{job.constraints.groups} * job.constraints.count);
  call.run(job);
}

inline void mlp_forward(const Launch& launch, Items parameters, Items slopes, py::handle x,
                        py::handle y) {
  Call call(launch, x);
  MlpForward job{read_network(call, parameters, slopes), rows_of<2>(x, "x")};
  job.x = call.input(x, "x", job.network.dtype, job.rows * job.network.inputs());
  job.y = call.array(y, "y", job.network.dtype, job.rows * job.network.outputs());
  call.run(job);
}

inline void mlp_backward(const Launch& launch, Items parameters, Items slopes, py::handle x,
                         py::handle upstream, py::handle grad_x, Items grads) {
  Call call(launch, x);
  MlpBackward job{read_network(call, parameters, slopes, grads), rows_of<2>(x, "x")};
  const DType dtype = job.network.dtype;
  job.x = call.input(x, "x", dtype, job.rows * job.network.inputs());
  job.upstream = call.input(upstream, "upstream", dtype, job.rows * job.network.outputs());
  job.grad_x = call.optional_output(grad_x, "grad_x", dtype, job.rows * job.network.inputs());
  call.run(job);
}

inline void bind_network(py::module_& module) {
  module.def("partials_forward", partials_forward);
  module.def("partials_backward", partials_backward);
  module.def("hinge_forward", hinge_forward);
  module.def("hinge_backward", hinge_backward);
  module.def("mlp_forward", mlp_forward);
  module.def("mlp_backward", mlp_backward);
}

}  // namespace monofast::binding
