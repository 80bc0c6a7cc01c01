// Python entry points that run all the jobs of a SwitchMLP's tower in one call.
#pragma once

#include "binding/network.h"
#include "binding/switch.h"
#include "jobs/switch_signs.h"

namespace monofast::binding {

// (signs, (rate, offset, constrained scale, free scale)) of the first layer
using SignsArguments = std::tuple<py::handle, std::array<double, 4>>;
// ((name, family, shape), on_output) of each later layer
using TowerSwitches =
    std::vector<std::tuple<std::tuple<py::handle, int, std::array<double, 3>>, bool>>;

// Arrays in one tensor of bytes, since each tensor costs as much as a small kernel.
class Pool {
 public:
  // Sets `*array` once the pool has its tensor.
  void reserve(const void** array, int64_t bytes) {
    arrays_.emplace_back(array, bytes_);
    bytes_ += round_up(bytes, 256);
  }

  void use(const Call& call, py::handle tensor) const {
    char* data = call.array<char>(tensor, "tape", DType::kUInt8, bytes_);
    for (const auto& [array, offset] : arrays_) *array = data + offset;
  }

  py::object allocate(const Call& call, py::handle like) const {
    py::object tensor =
        like.attr("new_empty")(bytes_, py::arg("dtype") = torch_module.attr("uint8"));
    use(call, tensor);
    return tensor;
  }

 private:
  std::vector<std::pair<const void**, int64_t>> arrays_;
  int64_t bytes_ = 0;
};

// The layers of a tower. What they pass to each other is left null.
struct Tower {
  int64_t rows;
  Network network;  // the parameters of all layers
  const void* x;
  SignedWeight signs;
  const void* matrix = nullptr;
  std::vector<Switch> switches;

  Tower(Call& call, const SignsArguments& first, const TowerSwitches& later, py::handle input,
        py::handle gain, const Items& parameters, const Items& grads = {})
      : rows(rows_of<2>(input, "x")),
        network(read_network(call, parameters, py::cast(std::vector<double>(later.size())), grads)),
        x(call.input(input, "x", network.dtype, rows * network.inputs())) {
    require(later.size() + 1 == network.layers.size(), "switches", "has the wrong length");
    const auto& [columns, numbers] = first;
    const Layer& layer = network.layers[0];
    signs = {network.dtype,
             layer.in,
             layer.out,
             layer.weight,
             call.input(gain, "gain", network.dtype, layer.in),
             call.array<int32_t>(columns, "signs", DType::kInt32, layer.in),
             numbers[0],
             numbers[1],
             numbers[2],
             numbers[3]};
    for (const auto& [activation, on_output] : later) {
      const Layer& own = network.layers[switches.size() + 1];
      switches.push_back({network.dtype,
                          read_activation(std::get<1>(activation), std::get<2>(activation)),
                          on_output, rows, own.in, own.out, nullptr, own.weight, own.bias});
    }
  }

  int64_t bytes(int64_t elements) const { return elements * size_of(network.dtype); }
  int64_t matrix_bytes() const { return bytes(int64_t{signs.in} * signs.out); }

  // What the forward pass keeps for the backward pass.
  Pool tape() {
    Pool pool;
    pool.reserve(&matrix, matrix_bytes());
    for (Switch& layer : switches) {
      pool.reserve(&layer.x, bytes(rows * layer.in));
      if (layer.on_output)
        pool.reserve(const_cast<const void**>(&layer.saved), layer.saved_bytes());
    }
    return pool;
  }

  // Room for a matrix, and for values between layers: those before switch i are `between[i % 2]`.
  Pool scratch(const void** spare_matrix, const void* (&between)[2]) const {
    Pool pool;
    pool.reserve(spare_matrix, matrix_bytes());
    int widest[2] = {};
    for (size_t i = 0; i < switches.size(); ++i) {
      widest[i % 2] = std::max(widest[i % 2], switches[i].in);
    }
    for (int i = 0; i < 2; ++i) pool.reserve(&between[i], bytes(rows * widest[i]));
    return pool;
  }

  Network first_layer(void* grad_matrix = nullptr) const {
    Layer layer = network.layers[0];
    layer.weight = matrix, layer.grad_weight = grad_matrix, layer.slope = 1;
    return {network.dtype, {layer}};
  }
};

// Returns the tape if `save`. `parameters` lists the weights and then the biases.
inline py::object tower_forward(const Launch& launch, const SignsArguments& first,
                                const TowerSwitches& later, py::handle x, py::handle gain,
                                Items parameters, bool save, py::handle y) {
  Call call(launch, x);
  Tower tower(call, first, later, x, gain, parameters);
  const void* between[2];
  const py::object memory =
      (save ? tower.tape() : tower.scratch(&tower.matrix, between)).allocate(call, x);
  const size_t depth = tower.switches.size();
  for (size_t i = 0; !save && i < depth; ++i) tower.switches[i].x = between[i % 2];
  void* last = call.array(y, "y", tower.network.dtype, tower.rows * tower.network.outputs());
  const auto input_of = [&](size_t i) {
    return i < depth ? const_cast<void*>(tower.switches[i].x) : last;
  };
  call.run(SignedWeightForward{tower.signs, const_cast<void*>(tower.matrix)},
           MlpForward{tower.first_layer(), tower.rows, tower.x, input_of(0)});
  for (size_t i = 0; i < depth; ++i) call.run(SwitchForward{tower.switches[i], input_of(i + 1)});
  return save ? memory : py::none();
}

inline void tower_backward(const Launch& launch, const SignsArguments& first,
                           const TowerSwitches& later, py::handle x, py::handle gain,
                           Items parameters, py::handle tape, py::handle upstream,
                           py::handle grad_x, py::handle grad_gain, Items grads) {
  Call call(launch, x);
  Tower tower(call, first, later, x, gain, parameters, grads);
  tower.tape().use(call, tape);
  const void *spare, *between[2];
  const py::object memory = tower.scratch(&spare, between).allocate(call, x);
  const Network& network = tower.network;
  const void* above =
      call.input(upstream, "upstream", network.dtype, tower.rows * network.outputs());
  for (size_t i = tower.switches.size(); i-- > 0; above = between[i % 2]) {
    const Layer& own = network.layers[i + 1];
    call.run(SwitchBackward{tower.switches[i], above, const_cast<void*>(between[i % 2]),
                            own.grad_weight, own.grad_bias});
  }
  void* below =
      call.optional_output(grad_x, "grad_x", network.dtype, tower.rows * network.inputs());
  call.run(
      MlpBackward{tower.first_layer(const_cast<void*>(spare)), tower.rows, tower.x, above, below},
      SignedWeightBackward{
          tower.signs, spare, network.layers[0].grad_weight,
          call.optional_output(grad_gain, "grad_gain", network.dtype, network.inputs())});
}

inline void bind_switch_tower(py::module_& module) {
  module.def("tower_forward", tower_forward);
  module.def("tower_backward", tower_backward);
}

}  // namespace monofast::binding
