// A network's forward pass on one tile of rows, shared by the Jacobian and the MLP kernels.
#pragma once

#include "cpu/layout.h"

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

// The cost of one pass of one row, in multiply-adds. In a thin network most of it is copying.
inline int64_t pass_cost(const Network& network) {
  constexpr int kPerRow = 8;  // what starting on a row costs, in elements
  return weight_count(network) +
         kCopyCost * (int64_t{network.inputs()} + network.outputs() + kPerRow);
}

// The number of rows that go through all layers together: whole blocks, and no more of them than
// `rows` needs.
template <class Layout>
int tile_rows(const Network& network, int64_t rows) {
  return static_cast<int>(
      std::min<int64_t>(round_up(rows, kBlock), Layout::capacity(weight_count(network))));
}

// The gate after each hidden layer of one tile.
template <class Layout>
class Gates {
 public:
  using T = typename Layout::Acc;

  // A product with a weight that is not finite must not skip zeros: PyTorch would give NaN.
  Gates(Arena& arena, const Network& network, bool may_skip_zeros, int capacity)
      : count_(static_cast<int>(network.layers.size()) - 1),
        gates_(arena.uninitialised<Gate<T>>(count_)) {
    const int row_words = network.mask_words();
    words_ = arena.uninitialised<uint64_t>(int64_t{capacity} * row_words);
    for (int l = 0; l < count_; ++l) {
      const T negative_slope = static_cast<T>(network.layers[l].activation.negative_slope);
      gates_[l] = {
          {words_ + span_, row_words}, negative_slope, negative_slope == 0 && may_skip_zeros};
      span_ += Layout::mask_offset(network.layers[l].out);
    }
  }

  // Keeps the masks at `words` from now on.
  void move_to(uint64_t* words) {
    for (int l = 0; l < count_; ++l) gates_[l].mask.words = words + (gates_[l].mask.words - words_);
    words_ = words;
  }

  // Copies the masks of some rows of the block at `words`, from the tile's row `at` on.
  void gather(const uint64_t* words, RowSet rows, int at) const {
    Layout::gather_masks(words, rows, span_, words_, at);
  }

  // Null before the first layer and after the last.
  const Gate<T>* after(int l) const { return 0 <= l && l < count_ ? gates_ + l : nullptr; }
  Bits nonzero(int l) const { return after(l) ? gates_[l].nonzero() : Bits{}; }

 private:
  int count_, span_ = 0;
  Gate<T>* gates_;
  uint64_t* words_;
};

// The weights and biases as operands, prepared once per call and shared by all threads.
template <class Layout>
struct PackedNetwork {
  using T = typename Layout::Acc;
  const Network& network;
  typename Layout::Weights* weights;
  Matrix<T>* biases;
  bool may_skip_zeros = true;

  PackedNetwork(const Context& context, Arena& arena, const Network& network)
      : network(network),
        weights(arena.zeros<typename Layout::Weights>(network.layers.size())),
        biases(arena.zeros<Matrix<T>>(network.layers.size())) {
    for (size_t l = 0; l < network.layers.size(); ++l) {
      const Layer& layer = network.layers[l];
      weights[l] =
          Layout::weights(context, arena, weight_array(layer.weight, network, l).transposed());
      may_skip_zeros = may_skip_zeros && Layout::may_skip_zeros(weights[l]);
      const Array bias = Array::of(layer.bias, network.dtype, 1, layer.out);
      if (layer.bias) biases[l] = pack<T>(context, arena, bias);
    }
  }
};

// One thread's activations.
template <class Layout>
class ForwardTile {
 public:
  using Tile = typename Layout::Tile;
  Gates<Layout> gates;

  ForwardTile(Arena& arena, const PackedNetwork<Layout>& packed, int capacity)
      : gates(arena, packed.network, packed.may_skip_zeros, capacity),
        packed_(packed),
        values_(arena.zeros<Tile>(packed.network.layers.size() + 1)) {
    const auto& layers = packed.network.layers;
    for (size_t l = 0; l <= layers.size(); ++l) {
      values_[l] = Tile::uninitialised(arena, capacity, l == 0 ? layers[0].in : layers[l - 1].out);
    }
  }

  // Runs rows [first, first + rows) of x through the first `layers` layers. Unless x is
  // `only_multiplied`, values(0) is a copy that the caller may overwrite.
  void run(const void* x, int64_t first, int rows, int layers, bool only_multiplied) {
    const Network& network = packed_.network;
    input_ = Layout::read(Array::of(x, network.dtype, rows, network.inputs(), first), values_[0],
                          only_multiplied);
    for (int l = 0; l < layers; ++l) {
      Layout::layer(values(l), gates.nonzero(l - 1), packed_.weights[l], packed_.biases[l],
                    gates.after(l), values(l + 1));
    }
  }

  // The input of layer l, or with l equal to the depth, the network's output.
  Tile values(int l) const { return l == 0 ? input_ : values_[l].top(input_.rows); }

 private:
  const PackedNetwork<Layout>& packed_;
  Tile* values_;
  Tile input_;
};

}  // namespace monofast::MONOFAST_ISA
