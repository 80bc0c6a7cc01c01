// Python entry points for the jobs of jobs/network.h.
#pragma once

#include "binding/call.h"
#include "jobs/network.h"

namespace monofast::binding {

// `chain` is (weights, biases, slopes). `grads`, for a backward job, lists a result for every
// weight and then for every bias.
inline Network read_network(Call& call, const py::tuple& chain,
                            const py::list& grads = py::list()) {
  py::sequence weights = chain[0], biases = chain[1], slopes = chain[2];
  const size_t depth = weights.size();
  require(depth > 0, "weights", "is empty");
  Network network{dtype_of(weights[0]), {}};
  network.layers.reserve(depth);
  for (size_t l = 0; l < depth; ++l) {
    const auto [out, in] = shape_of<2>(weights[l], "weight");
    require(l == 0 || in == network.outputs(), "weight", "does not chain");
    Layer layer{};
    layer.in = small_size(in, "weight");
    layer.out = small_size(out, "weight");
    layer.weight = call.input(weights[l], "weight", network.dtype, out * in);
    layer.bias = call.optional_input(biases[l], "bias", network.dtype, out);
    layer.slope = l + 1 < depth ? slopes[l].cast<double>() : 1.0;
    if (!grads.empty()) {
      layer.grad_weight = call.optional(grads[l], "grad_weight", network.dtype, out * in);
      layer.grad_bias = call.optional(grads[depth + l], "grad_bias", network.dtype, out);
    }
    network.layers.push_back(layer);
  }
  return network;
}

template <size_t Rank>
int64_t rows_of(py::handle tensor, const char* name) {
  const int64_t rows = shape_of<Rank>(tensor, name)[0];
  require(rows > 0, name, "has no rows");
  return rows;
}

inline Jacobian read_jacobian(Call& call, Network network, int64_t rows, py::handle features,
                              py::handle masks) {
  const int count = small_size(numel_of(features), "features");
  const int64_t words = rows * network.mask_words();
  return {std::move(network), rows, count,
          call.array<int32_t>(features, "features", DType::kInt32, count),
          call.optional<uint64_t>(masks, "masks", DType::kInt64, words)};
}

inline void require_masks(const Jacobian& jacobian) {
  require(jacobian.masks || jacobian.network.mask_words() == 0, "masks", "were not saved");
}

// `table` is any tensor of the call that has a value per group and constraint.
inline Constraints read_constraints(Call& call, const Jacobian& jacobian, py::handle table,
                                    py::handle slots, py::handle gain, py::handle active) {
  const int count = small_size(numel_of(gain), "gain");
  const int64_t groups = numel_of(table) / count;
  require(groups > 0 && jacobian.rows % groups == 0, "x", "does not split into equal groups");
  const int64_t partials = int64_t{jacobian.network.outputs()} * jacobian.n_features;
  return {small_size(groups, "t"), count,
          call.array<int32_t>(slots, "slots", DType::kInt32, partials),
          call.input(gain, "gain", real_dtype(jacobian.network.dtype), count),
          call.optional<uint8_t>(active, "active", DType::kUInt8, jacobian.rows * count)};
}

inline void partials_forward(const Launch& launch, const py::tuple& chain, py::handle x,
                             py::handle features, py::handle partials, py::handle masks) {
  Call call(launch, x);
  const int64_t rows = rows_of<2>(x, "x");
  PartialsForward job{read_jacobian(call, read_network(call, chain), rows, features, masks)};
  const Network& network = job.jacobian.network;
  job.x = call.input(x, "x", network.dtype, rows * network.inputs());
  job.partials = call.array(partials, "partials", network.dtype,
                            rows * network.outputs() * job.jacobian.n_features);
  call.run(job);
}

inline void partials_backward(const Launch& launch, const py::tuple& chain, py::handle features,
                              py::handle masks, py::handle upstream, const py::list& grads) {
  Call call(launch, upstream);
  const int64_t rows = rows_of<3>(upstream, "upstream");
  PartialsBackward job{
      read_jacobian(call, read_network(call, chain, grads), rows, features, masks)};
  require_masks(job.jacobian);
  const Network& network = job.jacobian.network;
  job.upstream = call.input(upstream, "upstream", network.dtype,
                            rows * network.outputs() * job.jacobian.n_features);
  call.run(job);
}

inline void hinge_forward(const Launch& launch, const py::tuple& chain, py::handle x,
                          py::handle features, py::handle slots, py::handle gain, py::handle t,
                          py::handle hinge, py::handle share, py::handle y, py::handle masks,
                          py::handle active) {
  Call call(launch, x);
  const int64_t rows = rows_of<2>(x, "x");
  HingeForward job{read_jacobian(call, read_network(call, chain), rows, features, masks)};
  job.constraints = read_constraints(call, job.jacobian, t, slots, gain, active);
  const Network& network = job.jacobian.network;
  const DType real = real_dtype(network.dtype);
  const int64_t cells = int64_t{job.constraints.groups} * job.constraints.count;
  job.x = call.input(x, "x", network.dtype, rows * network.inputs());
  job.t = call.input(t, "t", real, cells);
  job.hinge = call.array(hinge, "hinge", real, cells);
  job.share = call.array(share, "share", real, cells);
  job.y = call.optional(y, "y", real, rows * network.outputs());
  call.run(job);
}

inline void hinge_backward(const Launch& launch, const py::tuple& chain, py::handle features,
                           py::handle slots, py::handle gain, py::handle masks, py::handle active,
                           py::handle upstream, const py::list& grads) {
  Call call(launch, upstream);
  const int64_t rows = rows_of<2>(active, "active");
  HingeBackward job{read_jacobian(call, read_network(call, chain, grads), rows, features, masks)};
  job.constraints = read_constraints(call, job.jacobian, upstream, slots, gain, active);
  require_masks(job.jacobian);
  require(job.constraints.active, "active", "was not saved");
  job.upstream = call.input(upstream, "upstream", real_dtype(job.jacobian.network.dtype),
                            int64_t{job.constraints.groups} * job.constraints.count);
  call.run(job);
}

inline void mlp_forward(const Launch& launch, const py::tuple& chain, py::handle x, py::handle y) {
  Call call(launch, x);
  MlpForward job{read_network(call, chain), rows_of<2>(x, "x")};
  job.x = call.input(x, "x", job.network.dtype, job.rows * job.network.inputs());
  job.y = call.array(y, "y", job.network.dtype, job.rows * job.network.outputs());
  call.run(job);
}

inline void mlp_backward(const Launch& launch, const py::tuple& chain, py::handle x,
                         py::handle upstream, py::handle grad_x, const py::list& grads) {
  Call call(launch, x);
  MlpBackward job{read_network(call, chain, grads), rows_of<2>(x, "x")};
  const DType dtype = job.network.dtype;
  job.x = call.input(x, "x", dtype, job.rows * job.network.inputs());
  job.upstream = call.input(upstream, "upstream", dtype, job.rows * job.network.outputs());
  job.grad_x = call.optional(grad_x, "grad_x", dtype, job.rows * job.network.inputs());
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
