// A network's Jacobian in closed form, and the gradient of any function of it.
//
// With the gates D fixed, the Jacobian is a product of matrices, called links: B0 D B1 D ... Bn.
// Each row of B0 is a start, and each column of Bn is an end. A sweep multiplies one start through
// the other links, which gives its partial for every end. Either the starts are the outputs and the
// ends are the features, or the chain is transposed and they swap: whichever needs fewer sweeps.
#pragma once

#include "cpu/forward.h"

namespace monofast::MONOFAST_ISA {

struct Orientation {
  const Jacobian& jacobian;
  const Network& network;
  const int links;
  const bool from_outputs;
  const int n_starts, n_ends;
  const bool all_features;  // and in order, so that the first weight needs no gathering

  explicit Orientation(const Jacobian& jacobian)
      : jacobian(jacobian),
        network(jacobian.network),
        links(static_cast<int>(network.layers.size())),
        from_outputs(network.outputs() <= jacobian.n_features),
        n_starts(from_outputs ? network.outputs() : jacobian.n_features),
        n_ends(from_outputs ? jacobian.n_features : network.outputs()),
        all_features(jacobian.n_features == network.inputs() &&
                     std::is_sorted(jacobian.features, jacobian.features + jacobian.n_features)) {}

  int layer(int link) const { return from_outputs ? links - 1 - link : link; }
  // The hidden layer whose gate comes before `link`; out of range past the last link.
  int gate(int link) const { return from_outputs ? links - 1 - link : link - 1; }

  // `data` is that layer's weight or its gradient.
  Array link_array(int link, const void* data) const {
    Array array = weight_array(data, network, layer(link));
    if (layer(link) == 0 && !all_features)
      array = array.columns(jacobian.features, jacobian.n_features);
    return from_outputs ? array : array.transposed();
  }
  Array link_weight(int link) const { return link_array(link, network.layers[layer(link)].weight); }

  // Where a partial lies in a row's [outputs, n_features].
  int64_t position(int start, int end) const {
    return from_outputs ? int64_t{start} * n_ends + end : int64_t{end} * n_starts + start;
  }

  // One start's partials in rows [first, first + rows) of a [rows, outputs, n_features] array.
  Array partials_array(const void* data, int start, int64_t first, int rows) const {
    const int64_t size = int64_t{n_starts} * n_ends;
    return {const_cast<void*>(data),          network.dtype, rows, n_ends, size, position(0, 1),
            first * size + position(start, 0)};
  }

  // Multiply-adds in a forward pass and all sweeps of one row.
  int64_t row_cost() const { return pass_cost(network) * (1 + n_starts); }
};

// Takes (task, first row, start, partials [rows, n_ends], poisoned) for one block and start. The
// poisoned rows are those whose input or output is not finite.
template <class Layout>
using Emit = std::function<void(int, int64_t, int, const typename Layout::Tile&, RowSet)>;

inline Tasks sweep_tasks(const Context& context, const Orientation& chain) {
  return Tasks::balanced(context, chain.jacobian.rows, chain.row_cost()).in_steps_of(kBlock);
}

// Emits the partials of all rows of x, and writes the network's output to `y` unless that is null.
template <class Layout>
void sweep_rows(const Context& context, const Orientation& chain, const Tasks& tasks, const void* x,
                void* y, const Emit<Layout>& emit);

// The gradient of the partials, a block of rows and a start at a time.
template <class Layout>
struct Seeds {
  // Takes (block, start); gives the rows in which that gradient is not all zero.
  std::function<RowSet(int64_t, int)> live;
  // Takes (block, start, rows, tile, at); writes those rows' gradients, from tile row `at` on.
  std::function<void(int64_t, int, RowSet, const typename Layout::Tile&, int)> write;
};

// Writes the layers' gradients. Live rows are packed into tiles, and the others cost nothing.
template <class Layout>
void backpropagate(const Context& context, const Orientation& chain, const Seeds<Layout>& seeds);

}  // namespace monofast::MONOFAST_ISA
