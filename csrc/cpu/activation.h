// ReLU and LeakyReLU on a tile of rows, with their masks as bits.
#pragma once

#include "cpu/multiply.h"

namespace monofast::MONOFAST_ISA {

// The activation between two layers, for the rows of one tile.
template <class T>
struct Gate {
  Bits mask;  // set where the pre-activation is positive or NaN
  T slope;
  bool skip_zeros;  // products may skip the closed units

  Bits nonzero() const { return skip_zeros ? mask : Bits{}; }

  // Activates `z` in place and records the mask.
  void activate(const Matrix<T>& z) const {
    for_words(z, [&](int row, int col, int cols, auto vectors, auto closed) {
      T* values = z.at(row, col);
      uint64_t off = 0;
      for (int v = 0; v < vectors; ++v) {
        const Vec<T> value = load(values + v * kLanes<T>);
        const Flags<T> is_off = value <= 0;
        store(values + v * kLanes<T>, is_off ? closed(value) : value);
        off |= bits_of<T>(is_off) << (v * kLanes<T>);
      }
      mask.at(row, col) = ~off & (~uint64_t{0} >> (kBlock - cols));
    });
  }

  // to = from, times the activation's derivative.
  void pass(const Matrix<T>& from, const Matrix<T>& to) const {
    for_words(to, [&](int row, int col, int, auto vectors, auto closed) {
      const T* values = from.at(row, col);
      T* result = to.at(row, col);
      const uint64_t bits = mask.at(row, col);
      for (int v = 0; v < vectors; ++v) {
        const Vec<T> value = load(values + v * kLanes<T>);
        store(result + v * kLanes<T>, flags_of<T>(bits >> (v * kLanes<T>)) ? value : closed(value));
      }
    });
  }

 private:
  // Calls body(row, col, cols, vectors, closed) per mask word; closed(v) is what a closed unit
  // makes of v. ReLU gives exactly 0, where multiplying by its slope would turn -inf into NaN.
  template <class Body>
  MONOFAST_INLINE void for_words(const Matrix<T>& tile, Body&& body) const {
    const auto loop = [&](auto closed) {
      for_runs(0, tile.cols, kBlock, [&](int col, int cols) {
        constexpr std::integral_constant<int, kBlock / kLanes<T>> kFull;
        const int vectors = ceil_div(cols, kLanes<T>);
        if (vectors == kFull) {
          for (int row = 0; row < tile.rows; ++row) body(row, col, cols, kFull, closed);
        } else {
          for (int row = 0; row < tile.rows; ++row) body(row, col, cols, vectors, closed);
        }
      });
    };
    if (slope == 0) return loop([](Vec<T>) { return Vec<T>{}; });
    loop([slope = slope](Vec<T> value) { return value * slope; });
  }
};

}  // namespace monofast::MONOFAST_ISA
