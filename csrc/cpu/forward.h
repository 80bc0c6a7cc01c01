// A network's forward pass on one tile of rows, shared by the Jacobian and the MLP kernels.
#pragma once

#include "cpu/activation.h"
#include "jobs/network.h"

namespace monofast::MONOFAST_ISA {

inline Array weight_array(const void* data, const Network& network, int l) {
  return Array::of(data, network.dtype, network.layers[l].out, network.layers[l].in);
}

// Multiply-adds in one pass of one row.
inline int64_t weight_count(const Network& network) {
  int64_t count = 0;
  for (const Layer& layer : network.layers) count += int64_t{layer.in} * layer.out;
  return count;
}

// Rows that go through all layers together. Weights that spill from the L2 cache are fetched once
// per tile, so they get a taller one.
inline int tile_rows(const Network& network, int64_t rows) {
  return static_cast<int>(std::min<int64_t>(rows, weight_count(network) > 65536 ? 256 : kBlock));
}

// The gate after each hidden layer, for masks that lie at `words`, row by row.
template <class T>
class Gates {
 public:
  // A product with a weight that is not finite must not skip zeros: PyTorch would give NaN.
  Gates(const Network& network, bool finite_weights) {
    const int words = network.mask_words();
    int offset = 0;
    for (size_t l = 0; l + 1 < network.layers.size(); ++l) {
      const T slope = static_cast<T>(network.layers[l].slope);
      gates_.push_back({{{nullptr, words}, slope, slope == 0 && finite_weights}, offset});
      offset += ceil_div(network.layers[l].out, kBlock);
    }
  }

  void move_to(uint64_t* words) {
    for (auto& [gate, offset] : gates_) gate.mask.words = words + offset;
  }

  const Gate<T>& operator[](int l) const { return gates_[l].first; }

 private:
  std::vector<std::pair<Gate<T>, int>> gates_;
};

// Transposed weights and padded biases, packed once per call and shared by all threads.
template <class T>
struct PackedNetwork {
  const Network& network;
  std::vector<Matrix<T>> weights, biases;
  bool finite = true;

  PackedNetwork(const Context& context, Arena& arena, const Network& network) : network(network) {
    for (size_t l = 0; l < network.layers.size(); ++l) {
      const Layer& layer = network.layers[l];
      weights.push_back(
          pack<T>(context, arena, weight_array(layer.weight, network, l).transposed()));
      finite = finite && all_finite(weights.back());
      const Array bias = Array::of(layer.bias, network.dtype, 1, layer.out);
      biases.push_back(layer.bias ? pack<T>(context, arena, bias) : Matrix<T>{});
    }
  }
};

// One thread's activations.
template <class T>
class ForwardTile {
 public:
  Gates<T> gates;

  ForwardTile(Arena& arena, const PackedNetwork<T>& packed, int capacity)
      : gates(packed.network, packed.finite), packed_(packed) {
    const Network& network = packed.network;
    values_.push_back(Matrix<T>::uninitialised(arena, capacity, network.inputs()));
    for (const Layer& layer : network.layers) {
      values_.push_back(Matrix<T>::uninitialised(arena, capacity, layer.out));
    }
    gates.move_to(arena.uninitialised<uint64_t>(int64_t{capacity} * network.mask_words()));
  }

  // Takes rows [first, first + rows) of x. They are copied only to be converted or `padded`.
  void read(const void* x, int64_t first, int rows, bool padded) {
    const Network& network = packed_.network;
    const int cols = network.inputs();
    if (padded || network.dtype != real_dtype(network.dtype)) {
      input_ = values_[0].top(rows);
      read_rows(Array::of(x, network.dtype, rows, cols, first), input_, 0, rows);
    } else {
      input_ = Matrix<T>::view(static_cast<const T*>(x) + first * cols, rows, cols, cols);
    }
  }

  // The input of layer l, or with l equal to the depth, the network's output.
  Matrix<T> values(int l) const { return l == 0 ? input_ : values_[l].top(input_.rows); }
  Bits nonzero(int l) const { return l == 0 ? Bits{} : gates[l - 1].nonzero(); }

  // Runs the first `layers` layers, calling inspect(l, pre-activations) on each.
  template <class Inspect>
  void run(int layers, Inspect&& inspect) const {
    for (int l = 0; l < layers; ++l) {
      const Matrix<T> z = values(l + 1), &bias = packed_.biases[l];
      multiply(values(l), nonzero(l), packed_.weights[l], z, bias.repeat(0, z.rows));
      inspect(l, z);
      if (l + 2 < static_cast<int>(values_.size())) gates[l].activate(z);
    }
  }

  void run(int layers) const {
    run(layers, [](int, const Matrix<T>&) {});
  }

 private:
  const PackedNetwork<T>& packed_;
  std::vector<Matrix<T>> values_;
  Matrix<T> input_;
};

}  // namespace monofast::MONOFAST_ISA
