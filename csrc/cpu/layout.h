// Chooses how a tile of rows lies in memory. The network kernels are written once, over a layout
// that offers the following. A null gate is none, and `nonzero` may mark where an operand is not 0.
//
//   Tile                            values [rows, units]; `at(row, unit)` is one of them
//   capacity(weights)               rows that go through all layers together
//   mask_offset(units)              words from one hidden layer's masks to the next one's
//   weights(context, arena, array)  the operand of a product, from an array [in, out]
//   may_skip_zeros(weights)         whether a product with them may leave out zero terms
//   read(array, tile, only_multiplied), write(tile, array)
//                                   copies; `read` returns the rows, in place if that is enough
//   column(block, unit, scratch)    one unit's values, adjacent
//   not_finite(block)               the rows that hold NaN or infinity
//   layer(in, ..., gate, out)       out = activation(in weights + bias), and records the mask
//   link(in, ..., gate, out)        out = in weights, times the activation's derivative
//   repeat(row, gate, out)          out = the row, times the activation's derivative
//   add_outer(a, ..., b, sums)      sums += transpose(a) b
//   add_up(tile, sums)              sums += the sum of the rows
//   gather_masks(from, rows, words, to, at)
//                                   copies some of a block's masks to a tile's, from row `at` on
#pragma once

#include "cpu/narrow.h"
#include "cpu/wide.h"

namespace monofast::MONOFAST_ISA {

// Skipping closed units pays once a row is several vectors long.
template <class T>
bool is_narrow(const Network& network) {
  constexpr int kWidestHidden = std::max(32, 5 * kLanes<T>), kWidestEnd = 1024;
  bool narrow =
      network.layers.size() > 1 && std::max(network.inputs(), network.outputs()) <= kWidestEnd;
  for (size_t l = 1; l < network.layers.size(); ++l)
    narrow &= network.layers[l].in <= kWidestHidden;
  return narrow;
}

// Calls body(Layout{}). A backward job gets the layout in which its masks were written.
template <class Body>
void with_layout(const Network& network, Body&& body) {
  with_acc_type(network.dtype, [&](auto acc) {
    using T = decltype(acc);
    is_narrow<T>(network) ? body(Narrow<T>{}) : body(Wide<T>{});
  });
}

#define MONOFAST_FOR_LAYOUTS(apply) \
  apply(Narrow<float>) apply(Narrow<double>) apply(Wide<float>) apply(Wide<double>)

}  // namespace monofast::MONOFAST_ISA
