#include "cuda/chain.h"

namespace monofast::cuda {

ChainBuilder::ChainBuilder(Chain& chain, const Network& network)
    : ChainBuilder(chain, network, nullptr) {}

ChainBuilder::ChainBuilder(Chain& chain, const Jacobian& jacobian)
    : ChainBuilder(chain, jacobian.network, &jacobian) {}

ChainBuilder::ChainBuilder(Chain& chain, const Network& network, const Jacobian* jacobian)
    : chain_(chain),
      network_(network),
      jacobian_(jacobian),
      from_outputs_(jacobian && network.outputs() <= jacobian->n_features) {
  if (network.layers.size() > kMaxLayers || (jacobian && network.layers.size() < 2)) {
    throw std::invalid_argument("the CUDA kernels do not take a network of this depth");
  }
  const int depth = chain.depth = static_cast<int>(network.layers.size());
  const auto level = [&](int l) -> Level& { return chain.levels[from_outputs_ ? depth - l : l]; };
  level(0) = {jacobian ? jacobian->n_features : network.inputs()};
  for (int l = 0; l < depth; ++l) {
    const Layer& layer = network.layers[l];
    chain.links[l] = {-1, -1, -1, -1, -1};
    level(l + 1) = {layer.out, 0, layout_.mask_words,
                    static_cast<float>(layer.activation.negative_slope)};
    if (l + 1 == depth) break;
    layout_.mask_words += blocks_in(layer.out);
    layout_.widest = std::max(layout_.widest, layer.out);
  }
}

RowLayout ChainBuilder::keep_all_levels() {
  for (int i = 0; i <= chain_.depth; ++i) {
    chain_.levels[i].offset = layout_.tile_bytes;
    layout_.tile_bytes += row_bytes(i);
  }
  return layout_;
}

RowLayout ChainBuilder::alternate_levels(ChainBuilder* other) {
  int bytes[2] = {};
  for (const ChainBuilder* builder : {this, other}) {
    for (int i = 0; builder && i < chain_.depth; ++i) {
      bytes[i % 2] = std::max(bytes[i % 2], builder->row_bytes(i));
    }
  }
  for (ChainBuilder* builder : {this, other}) {
    for (int i = 0; builder && i < chain_.depth; ++i) {
      builder->chain_.levels[i].offset = i % 2 * bytes[0];
    }
  }
  layout_.tile_bytes = bytes[0] + bytes[1];
  return layout_;
}

void ChainBuilder::pack_up(Packing& packing, int first, int stop) {
  for (int i = first; i < stop; ++i) {
    chain_.links[i].up = packing.weights.add(weight(i));
    if (jacobian_) continue;
    chain_.links[i].bias = packing.biases.add(Matrix::whole(layer(i).bias, layer(i).out, 1));
  }
}

void ChainBuilder::pack_down(Packing& packing, int first, int stop) {
  for (int i = first; i < stop; ++i) {
    chain_.links[i].down = packing.weights.add(weight(i).transpose());
  }
}

void ChainBuilder::add_gradients(Gradients& gradients, bool biases) {
  for (int i = 0; i < chain_.depth; ++i) {
    chain_.links[i].grad_weight = gradients.results.add(view(i, layer(i).grad_weight));
    if (!biases) continue;
    chain_.links[i].grad_bias =
        gradients.results.add(Matrix::whole(layer(i).grad_bias, layer(i).out, 1));
  }
}

PartialIndex ChainBuilder::partial_index() const {
  const int features = jacobian_->n_features, per_row = features * network_.outputs();
  return from_outputs_ ? PartialIndex{features, 1, per_row} : PartialIndex{1, features, per_row};
}

const Layer& ChainBuilder::layer(int link) const {
  return network_.layers[from_outputs_ ? chain_.depth - 1 - link : link];
}

// `data` is the layer's weight or its gradient; the view leads from level `link` to the next.
Matrix ChainBuilder::view(int link, const void* data) const {
  Matrix matrix = Matrix::whole(data, layer(link).out, layer(link).in);
  if (jacobian_ && &layer(link) == &network_.layers.front()) {
    matrix.columns = jacobian_->n_features;
    matrix.selection = jacobian_->features;
  }
  return from_outputs_ ? matrix.transpose() : matrix;
}

int ChainBuilder::row_bytes(int level) const {
  return tile_row_bytes(network_.dtype, chain_.levels[level].width);
}

}  // namespace monofast::cuda
