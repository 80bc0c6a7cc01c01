#include "cpu/narrow.h"

#include "cpu/shuffle.h"

namespace monofast::MONOFAST_ISA {
namespace {

// A register tile is at most kUnits units by kVectors vectors of rows.
constexpr int kUnits = 6, kVectors = kRegisters == 32 ? 4 : 2;
template <class T>
constexpr int kStripRows = kVectors * kLanes<T>;

template <class T>
using Tile = typename Narrow<T>::Tile;

// The lanes that a product fills for this many rows.
template <class T>
int filled_rows(int rows) {
  return round_up(rows, kStripRows<T>);
}

template <class T>
struct Product {
  Tile<T> in;
  typename Narrow<T>::Weights weights;
  const T* bias;        // or null
  const Gate<T>* gate;  // or null
  bool records;         // the gate's mask is written, not read
  Tile<T> out;
};

template <int Units, class T>
MONOFAST_INLINE void finish(const Product<T>& product, int unit, int row,
                            Vec<T> (&sum)[Units][kVectors]) {
  T* out = product.out.at(row, unit);
  const auto store_all = [&](auto u, auto&& value) __attribute__((always_inline)) {
    unrolled<kVectors>([&](auto v) __attribute__((always_inline)) {
      store(out + u * kBlock + v * kLanes<T>, value(sum[u][v], v * kLanes<T>));
    });
  };
  if (!product.gate) {
    return unrolled<Units>([&](auto u) __attribute__((always_inline)) {
      store_all(u, [](Vec<T> z, int) { return z; });
    });
  }
  uint64_t* masks = product.gate->mask.words + unit;
  with_negative_slope(product.gate->negative_slope, [&](auto gated) __attribute__((always_inline)) {
    if (product.records) {
      unrolled<Units>([&](auto u) __attribute__((always_inline)) {
        uint64_t open = 0;
        store_all(u, [&](Vec<T> z, int lane) __attribute__((always_inline)) {
          open |= positive_or_nan<T>(z) << lane;
          return gated.activate(z);
        });
        masks[u] = row == 0 ? open : masks[u] | open << row;
      });
    } else {
      unrolled<Units>([&](auto u) __attribute__((always_inline)) {
        const uint64_t open = masks[u] >> row;
        store_all(u, [&](Vec<T> z, int lane)
                         __attribute__((always_inline)) { return gated.by_mask(z, open, lane); });
      });
    }
  });
}

// Units [begin, end) of the product, `Units` at a time.
template <int Units, class T>
__attribute__((noinline)) void multiply_units(const Product<T> product, int begin, int end) {
  const auto [first_weight, in_stride, out_stride] = product.weights;
  const int64_t step = out_stride;
  const int rows = kStripRows<T> == kBlock ? kBlock : product.out.rows;
  for (int unit = begin; unit < end; unit += Units) {
    for (int row = 0; row < rows; row += kStripRows<T>) {
      Vec<T> sum[Units][kVectors];
      unrolled<Units>([&](auto u) __attribute__((always_inline)) {
        const Vec<T> bias = product.bias ? product.bias[unit + u] - Vec<T>{} : Vec<T>{};
        unrolled<kVectors>([&](auto v) { sum[u][v] = bias; });
      });
      const T *weight = first_weight + unit * step, *in = product.in.at(row, 0);
      int terms = product.in.cols;
      do {
        Vec<T> values[kVectors];
        unrolled<kVectors>([&](auto v) { values[v] = load(in + v * kLanes<T>); });
        unrolled<Units>([&](auto u) __attribute__((always_inline)) {
          const T w = weight[u * step];
          unrolled<kVectors>([&](auto v) { sum[u][v] += w * values[v]; });
        });
        weight += in_stride, in += kBlock;
      } while (--terms);
      finish(product, unit, row, sum);
    }
  }
}

// Uses register tiles of nearly equal size, since a thin last one has too few independent sums to
// hide the latency of a multiply-add.
template <class T>
void multiply_all(const Product<T>& product) {
  const int units = product.out.cols, tiles = ceil_div(units, kUnits);
  checkpoint(int64_t{kBlock} * product.in.cols * units);
  const int size = units / tiles, larger = units % tiles * (size + 1);
  const auto run = [&](int size, int begin, int end) {
    with_constant<kUnits>(size, [&](auto n) { multiply_units<n>(product, begin, end); });
  };
  if (larger) run(size + 1, 0, larger);
  run(size, larger, units);
}

// Fills a tile's columns from a plain array, and with zeros the lanes past its rows.
template <class T>
void transpose_into(const Matrix<T>& from, T* tile) {
  constexpr int n = kLanes<T>;
  const int64_t stride = from.row_stride;
  const int cols = std::min(from.cols, n);
  for_runs(0, filled_rows<T>(from.rows), n, [&](int top, int) {
    const int rows = from.rows - top;
    for (int col = 0; col < from.cols; col += n) {
      const int first = std::min(col, from.cols - cols);  // the last square overlaps the one before
      const int64_t corner = top * stride + first;
      T* to = tile + first * kBlock + top;
      if (rows >= n && (cols == n || (rows - n + 1) * stride >= n)) {
        transpose_square(from.data + corner, stride, to, kBlock);  // may read on into later rows
      } else {
        store_transposed(to, kBlock, [&](int i) {
          return i < rows ? load_first(from.data + corner + i * stride, cols) : Vec<T>{};
        });
      }
    }
  });
}

// Calls body(col, rows by columns) for each run of the tile's columns, transposed.
template <class T, class Body>
void by_rows(const Tile<T>& tile, Body&& body) {
  constexpr int n = kLanes<T>;
  alignas(64) T scratch[kBlock * kBlock];
  for_runs(0, tile.cols, kBlock, [&](int first, int cols) {
    const int stride = round_up(cols, n);
    std::fill(tile.at(0, first + cols), tile.at(0, first + stride), T{});
    for (int col = 0; col < cols; col += n) {
      for (int row = 0; row < tile.rows; row += n) {
        transpose_square(tile.at(row, first + col), kBlock, scratch + row * stride + col, stride);
      }
    }
    body(first, Matrix<T>::view(scratch, tile.rows, cols, stride));
  });
}

}  // namespace

template <class T>
auto Narrow<T>::weights(const Context&, Arena& arena, const Array& from) -> Weights {
  if (from.dtype == acc_dtype(from.dtype) && !from.row_index && !from.col_index) {
    return {static_cast<const T*>(from.data) + from.offset, from.row_stride, from.col_stride};
  }
  const bool by_input = from.col_stride == 1;  // copy along whichever side is contiguous
  const Array oriented = by_input ? from : from.transposed();
  const int64_t stride = round_up(oriented.cols, kLanes<T>);
  const T* copy = arena.uninitialised<T>(oriented.rows * stride);
  read_rows(oriented, Matrix<T>::view(copy, oriented.rows, oriented.cols, stride), 0,
            oriented.rows);
  return {copy, by_input ? stride : 1, by_input ? 1 : stride};
}

template <class T>
auto Narrow<T>::read(const Array& from, const Tile& to, bool) -> Tile {
  const int filled = filled_rows<T>(from.rows);
  if (from.cols == 1) {
    read_rows(from.transposed(), Matrix<T>::view(to.data, 1, from.rows, kBlock), 0, 1);
    std::fill(to.data + from.rows, to.data + filled, T{});
  } else if (from.dtype == acc_dtype(from.dtype)) {
    const T* values = static_cast<const T*>(from.data) + from.offset;
    transpose_into(Matrix<T>::view(values, from.rows, from.cols, from.row_stride), to.data);
  } else {
    alignas(64) T scratch[kBlock * kBlock];
    for_runs(0, from.cols, kBlock, [&](int first, int cols) {
      const auto converted = Matrix<T>::view(scratch, from.rows, cols, kBlock);
      read_rows(from.column_range(first, cols), converted, 0, from.rows);
      transpose_into(converted, to.at(0, first));
    });
  }
  return to.top(from.rows);
}

template <class T>
void Narrow<T>::write(const Tile& from, const Array& to) {
  if (from.cols < kLanes<T>) {
    return write_rows(Matrix<T>::view(from.data, from.cols, from.rows, kBlock), to.transposed(), 0,
                      from.cols);
  }
  by_rows<T>(from, [&](int first, const Matrix<T>& rows) {
    write_rows(rows, to.column_range(first, rows.cols), 0, rows.rows);
  });
}

template <class T>
RowSet Narrow<T>::not_finite(const Tile& tile) {
  RowSet rows = 0;
  for (int row = 0; row < tile.rows; row += kStripRows<T>) {
    Flags<T> zeros_or_nan[kVectors] = {};
    for (int col = 0; col < tile.cols; ++col) {
      unrolled<kVectors>([&](auto v) {
        const Vec<T> value = load(tile.at(row + v * kLanes<T>, col));
        zeros_or_nan[v] |= (Flags<T>)(value - value);
      });
    }
    unrolled<kVectors>([&](auto v) {
      rows |= positive_or_nan<T>((Vec<T>)zeros_or_nan[v]) << (row + v * kLanes<T>);
    });
  }
  return rows & first_rows(tile.rows);
}

template <class T>
void Narrow<T>::layer(const Tile& in, Bits, const Weights& weights, const Matrix<T>& bias,
                      const Gate<T>* gate, const Tile& out) {
  multiply_all<T>({in, weights, bias.data, gate, true, out});
}

template <class T>
void Narrow<T>::link(const Tile& in, Bits, const Weights& weights, const Gate<T>* gate,
                     const Tile& out) {
  multiply_all<T>({in, weights, nullptr, gate, false, out});
}

template <class T>
void Narrow<T>::repeat(const Matrix<T>& row, const Gate<T>& gate, const Tile& out) {
  with_negative_slope(gate.negative_slope, [row, out, masks = gate.mask.words](auto gated) {
    for (int unit = 0; unit < out.cols; ++unit) {
      const Vec<T> value = *row.at(0, unit) - Vec<T>{};
      const uint64_t open = masks[unit];
      unrolled<kBlock / kLanes<T>>([&](auto v) __attribute__((always_inline)) {
        store(out.at(v * kLanes<T>, unit), gated.by_mask(value, open, v * kLanes<T>));
      });
    }
  });
}

template <class T>
void Narrow<T>::add_outer(const Tile& a, Bits, const Tile& b, const Matrix<T>& sums) {
  by_rows<T>(b, [&](int first, const Matrix<T>& rows) {
    const auto part = Matrix<T>::view(sums.at(0, first), a.cols, rows.cols, sums.row_stride);
    multiply(Matrix<T>::view(a.data, a.cols, a.rows, kBlock), {}, rows, part, part);
  });
}

template <class T>
void Narrow<T>::add_up(const Tile& tile, const Matrix<T>& sums) {
  constexpr int n = kLanes<T>;
  const RowSet rows = first_rows(tile.rows);
  const auto sum_of_rows = [&](int unit) {
    Vec<T> sum{};
    unrolled<kBlock / n>([&](auto v) __attribute__((always_inline)) {
      sum += where_set<T>(rows, v * n, load(tile.at(v * n, unit)), Vec<T>{});
    });
    return sum;
  };
  for_runs(0, tile.cols, n, [&](int first, int units) {
    int unit = first;
    const Vec<T> total = lane_sums<T>([&](Vec<T>* v) __attribute__((always_inline)) {
      unrolled<kSegment<T>>([&](auto i) __attribute__((always_inline)) {
        v[i] = unit < first + units ? sum_of_rows(unit) : Vec<T>{};
        ++unit;
      });
    });
    store(sums.at(0, first), load(sums.at(0, first)) + total);
  });
}

template <class T>
void Narrow<T>::gather_masks(const uint64_t* __restrict from, RowSet rows, int words,
                             uint64_t* __restrict to, int at) {
  while (rows) {  // one run of consecutive rows at a time
    const int first = __builtin_ctzll(rows);
    const RowSet later = rows & (rows + (rows & -rows)), kept = first_rows(at);
    for (int w = 0; w < words; ++w) to[w] = (to[w] & kept) | from[w] >> first << at;
    at += __builtin_popcountll(rows ^ later);
    rows = later;
  }
}

template struct Narrow<float>;
template struct Narrow<double>;

}  // namespace monofast::MONOFAST_ISA
