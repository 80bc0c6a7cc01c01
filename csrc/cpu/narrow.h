// The tile layout for narrow networks: a unit's rows lie across the vector lanes. No width is
// padded, the weights are used where they lie, and a gate is applied while its sums are still in
// registers. layout.h describes the interface.
#pragma once

#include "cpu/gate.h"

namespace monofast::MONOFAST_ISA {

template <class T>
struct Narrow {
  using Acc = T;

  // One block of rows. The lanes past `rows` hold values that nothing reads out.
  struct Tile {
    T* data = nullptr;
    int rows = 0, cols = 0;
    static constexpr int64_t row_stride = 1;

    // Pads the units to whole vectors, so that the tile can be transposed in squares.
    static Tile uninitialised(Arena& arena, int rows, int cols) {
      const int padded = round_up(cols, kLanes<T>);
      return {arena.uninitialised<T>(padded * kBlock), rows, cols};
    }
    void clear() const { std::fill_n(data, cols * kBlock, T{}); }
    T* at(int row, int col) const { return data + col * kBlock + row; }
    Tile top(int count) const { return {data, count, cols}; }
    Tile from_row(int, int count) const { return top(count); }
  };

  struct Weights {
    const T* data = nullptr;
    int64_t in_stride = 0, out_stride = 0;
  };

  static int capacity(int64_t) { return kBlock; }
  static int mask_offset(int units) { return units; }

  static Weights weights(const Context& context, Arena& arena, const Array& from);
  static bool may_skip_zeros(const Weights&) { return false; }

  static Tile read(const Array& from, const Tile& to, bool only_multiplied);
  static void write(const Tile& from, const Array& to);
  static const T* column(const Tile& tile, int unit, T*) { return tile.at(0, unit); }
  static RowSet not_finite(const Tile& tile);

  static void layer(const Tile& in, Bits, const Weights& weights, const Matrix<T>& bias,
                    const Gate<T>* gate, const Tile& out);
  static void link(const Tile& in, Bits, const Weights& weights, const Gate<T>* gate,
                   const Tile& out);
  static void repeat(const Matrix<T>& row, const Gate<T>& gate, const Tile& out);

  static void add_outer(const Tile& a, Bits, const Tile& b, const Matrix<T>& sums);
  static void add_up(const Tile& tile, const Matrix<T>& sums);

  static void gather_masks(const uint64_t* from, RowSet rows, int words, uint64_t* to, int at);
};

}  // namespace monofast::MONOFAST_ISA
