// The tile layout for wide networks: a row's units lie across the vector lanes, so that a product
// can skip the units that a ReLU has closed. layout.h describes the interface.
#pragma once

#include "cpu/gate.h"
#include "jobs/network.h"

namespace monofast::MONOFAST_ISA {

template <class T>
struct Wide {
  using Acc = T;
  using Tile = Matrix<T>;

  struct Weights : Matrix<T> {
    bool thin = false;  // then it is stored as [out, in]
  };

  // Weights that spill from the L2 cache are fetched once per tile, so they get a taller one.
  static int capacity(int64_t weights) { return weights > 65536 ? 4 * kBlock : kBlock; }
  static int mask_offset(int units) { return ceil_div(units, kBlock); }

  static Weights weights(const Context& context, Arena& arena, const Array& from) {
    const bool thin = is_thin<T>(from.rows, from.cols);
    return {pack<T>(context, arena, thin ? from.transposed() : from), thin};
  }
  static bool may_skip_zeros(const Weights& weights) { return all_finite<T>(weights); }

  static Tile read(const Array& from, const Tile& to, bool only_multiplied);
  static void write(const Tile& from, const Array& to);
  static const T* column(const Tile& tile, int unit, T* scratch);
  static RowSet not_finite(const Tile& tile);

  static void layer(const Tile& in, Bits nonzero, const Weights& weights, const Matrix<T>& bias,
                    const Gate<T>* gate, const Tile& out);
  static void link(const Tile& in, Bits nonzero, const Weights& weights, const Gate<T>* gate,
                   const Tile& out);
  static void repeat(const Matrix<T>& row, const Gate<T>& gate, const Tile& out);

  static void add_outer(const Tile& a, Bits nonzero, const Tile& b, const Matrix<T>& sums) {
    add_outer_products(a, nonzero, b, sums);
  }
  static void add_up(const Tile& tile, const Matrix<T>& sums) { add_rows(tile, sums); }

  static void gather_masks(const uint64_t* from, RowSet rows, int words, uint64_t* to, int at);
};

}  // namespace monofast::MONOFAST_ISA
