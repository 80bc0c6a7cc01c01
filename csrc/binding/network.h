// Reads a network's parameters and activations, for every entry point that takes one.
#pragma once

#include "binding/call.h"
#include "jobs/network.h"
#include "programs/workspace.h"

namespace monofast::binding {

// Python passes activations as one flat list, with this many numbers for each: the family's code
// out of `FAMILY_CODES`, the scale, the negative slope and the rate.
constexpr size_t kActivationNumbers = 4;

inline Activation<double> read_activation(const Items& activations, size_t index) {
  const auto number = [&](size_t i) {
    return activations[index * kActivationNumbers + i].cast<double>();
  };
  const double code = number(0);
  require(code >= 0 && code < std::size(kFamilyNames), "activation", "is unknown");
  return {static_cast<Family>(static_cast<int>(code)), number(1), number(2), number(3)};
}

// `parameters` lists the weights and then the biases, and `grads`, for a backward job, a result for
// each of them.
inline Network read_network(Call& call, const Items& parameters, const Items& activations,
                            const Items& grads = {}) {
  const size_t depth = parameters.size() / 2;
  require(depth > 0, "parameters", "is empty");
  Network network{dtype_of(parameters[0]), {}};
  network.layers.reserve(depth);
  for (size_t l = 0; l < depth; ++l) {
    const py::handle weight = parameters[l];
    const auto [out, in] = shape_of<2>(weight, "weight");
    require(l == 0 || in == network.outputs(), "weight", "does not fit the layer before it");
    Layer layer{};
    layer.in = small_size(in, "weight");
    layer.out = small_size(out, "weight");
    layer.weight = call.input(weight, "weight", network.dtype, out * in);
    layer.bias = call.optional_input(parameters[depth + l], "bias", network.dtype, out);
    layer.activation = read_activation(activations, l);
    if (grads) {
      layer.grad_weight = call.optional_output(grads[l], "grad_weight", network.dtype, out * in);
      layer.grad_bias = call.optional_output(grads[depth + l], "grad_bias", network.dtype, out);
    }
    network.layers.push_back(layer);
  }
  return network;
}

// `read_network` for the jobs of jobs/network.h.
inline Network read_mlp(Call& call, const Items& parameters, const Items& activations,
                        const Items& grads = {}) {
  Network network = read_network(call, parameters, activations, grads);
  for (const Layer& layer : network.layers) {
    require(is_piecewise_linear(layer.activation.family), "activation", "has no MLP kernel");
  }
  return network;
}

// A network with no arrays, which is enough to size a tape. `widths` go from input to output.
inline Network network_of_widths(DType dtype, const std::vector<int>& widths) {
  require(widths.size() > 1, "widths", "has no layer");
  Network network{dtype, {}};
  for (size_t l = 1; l < widths.size(); ++l) network.layers.push_back({widths[l - 1], widths[l]});
  return network;
}

// Lays the arrays of place(workspace) out in the tensor `tape`, which must be large enough.
template <class Place>
void read_tape(const Call& call, py::handle tape, Place&& place) {
  lay_out(call.tape(tape, lay_out(nullptr, place)), place);
}

template <size_t Rank>
int64_t rows_of(py::handle tensor, const char* name) {
  const int64_t rows = shape_of<Rank>(tensor, name)[0];
  require(rows > 0, name, "has no rows");
  return rows;
}

// The widths from input to output if the rows `x` and the parameters are plain tensors that fit
// together, and otherwise None. The usual call can then skip `Network.check`, which words the
// errors and takes as long as a small kernel.
inline py::object widths_if_plain(py::handle x, Items parameters) {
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

inline void bind_network(py::module_& module) {
  py::dict codes;
  for (size_t code = 0; code < std::size(kFamilyNames); ++code) codes[kFamilyNames[code]] = code;
  module.attr("FAMILY_CODES") = codes;
  module.attr("TAPE_ROWS") = kTapeRows;
}

}  // namespace monofast::binding
