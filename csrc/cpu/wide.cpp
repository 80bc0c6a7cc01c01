#include "cpu/wide.h"

namespace monofast::MONOFAST_ISA {
namespace {

// Calls body(col, cols, vectors, gated) for the columns of each mask word.
template <class T, class Body>
MONOFAST_INLINE void for_words(int width, T negative_slope, Body&& body) {
  with_negative_slope(negative_slope, [&](auto gated) {
    for_runs(0, width, kBlock, [&](int col, int cols) {
      if (cols < kBlock) return body(col, cols, ceil_div(cols, kLanes<T>), gated);
      body(col, cols, std::integral_constant<int, kBlock / kLanes<T>>{}, gated);
    });
  });
}

// Activates `z` in place and records the mask.
template <class T>
void activate(const Gate<T>& gate, const Matrix<T>& z) {
  for_words(z.cols, gate.negative_slope,
            [z, mask = gate.mask](int col, int cols, auto vectors, auto gated) {
              T* values = z.at(0, col);
              uint64_t* word = &mask.at(0, col);
              for (int row = 0; row < z.rows;
                   ++row, values += z.row_stride, word += mask.row_stride) {
                uint64_t open = 0;
                for (int v = 0; v < vectors; ++v) {
                  const Vec<T> value = load(values + v * kLanes<T>);
                  const uint64_t bits = positive_or_nan<T>(value);
                  store(values + v * kLanes<T>, gated.activate(value));
                  open |= bits << (v * kLanes<T>);
                }
                *word = open & first_rows(cols);
              }
            });
}

// to = from, times the activation's derivative.
template <class T>
void pass(const Gate<T>& gate, const Matrix<T>& from, const Matrix<T>& to) {
  for_words(to.cols, gate.negative_slope,
            [from, to, mask = gate.mask](int col, int, auto vectors, auto gated) {
              const T* values = from.at(0, col);
              T* result = to.at(0, col);
              for (int row = 0; row < to.rows;
                   ++row, values += from.row_stride, result += to.row_stride) {
                const uint64_t bits = mask.at(row, col);
                for (int v = 0; v < vectors; ++v) {
                  store(result + v * kLanes<T>,
                        gated.by_mask(load(values + v * kLanes<T>), bits, v * kLanes<T>));
                }
              }
            });
}

template <class T>
void product(const Matrix<T>& in, Bits nonzero, const typename Wide<T>::Weights& weights,
             const Matrix<T>& bias, const Matrix<T>& out) {
  if (weights.thin) return multiply_dots<T>(in, weights, out, bias);
  multiply<T>(in, nonzero, weights, out, bias.repeat(0, out.rows));
}

}  // namespace

template <class T>
Matrix<T> Wide<T>::read(const Array& from, const Tile& to, bool only_multiplied) {
  if (only_multiplied && from.dtype == acc_dtype(from.dtype)) {
    return Tile::view(static_cast<const T*>(from.data) + from.offset, from.rows, from.cols,
                      from.row_stride);
  }
  read_rows(from, to, 0, from.rows);
  return to.top(from.rows);
}

template <class T>
void Wide<T>::write(const Tile& from, const Array& to) {
  if (from.cols > 1 || to.dtype != acc_dtype(to.dtype)) return write_rows(from, to, 0, from.rows);
  T* column = static_cast<T*>(to.data) + to.offset;
  for (int r = 0; r < from.rows; ++r) column[r * to.row_stride] = from.data[r * from.row_stride];
}

template <class T>
const T* Wide<T>::column(const Tile& tile, int unit, T* scratch) {
  const T* values = tile.at(0, unit);
  for (int r = 0; r < tile.rows; ++r) scratch[r] = values[r * tile.row_stride];
  return scratch;
}

template <class T>
RowSet Wide<T>::not_finite(const Tile& tile) {
  RowSet rows = 0;
  for_runs(0, tile.cols, kPanel<T>, [&](int first, int count) {
    for (int r = 0; r < tile.rows; ++r) {
      const T* values = tile.at(r, first);
      Flags<T> bad{};
      int j = 0;
      for (; j + kLanes<T> <= count; j += kLanes<T>) bad |= load(values + j) * 0 != 0;
      bool any = bits_of<T>(bad) != 0;
      for (; j < count; ++j) any |= values[j] * 0 != 0;
      rows |= RowSet{any} << r;
    }
  });
  return rows;
}

template <class T>
void Wide<T>::layer(const Tile& in, Bits nonzero, const Weights& weights, const Matrix<T>& bias,
                    const Gate<T>* gate, const Tile& out) {
  product<T>(in, nonzero, weights, bias, out);
  if (gate) activate(*gate, out);
}

template <class T>
void Wide<T>::link(const Tile& in, Bits nonzero, const Weights& weights, const Gate<T>* gate,
                   const Tile& out) {
  product<T>(in, nonzero, weights, {}, out);
  if (gate) pass(*gate, out, out);
}

template <class T>
void Wide<T>::repeat(const Matrix<T>& row, const Gate<T>& gate, const Tile& out) {
  pass(gate, row.repeat(0, out.rows), out);
}

template <class T>
void Wide<T>::gather_masks(const uint64_t* from, RowSet rows, int words, uint64_t* to, int at) {
  to += int64_t{at} * words;
  for_each_row(rows, [&](int64_t row) {
    for (int w = 0; w < words; ++w) *to++ = from[row * words + w];
  });
}

template struct Wide<float>;
template struct Wide<double>;

}  // namespace monofast::MONOFAST_ISA
