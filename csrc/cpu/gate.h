// The activation between two layers, and sets of rows as bits.
#pragma once

#include "cpu/multiply.h"

namespace monofast::MONOFAST_ISA {

// ReLU or LeakyReLU, for the rows of one tile.
template <class T>
struct Gate {
  Bits mask;  // set where the pre-activation is positive or NaN; the tile's layout orders it
  T negative_slope;
  bool skip_zeros;  // products may skip the closed units

  Bits nonzero() const { return skip_zeros ? mask : Bits{}; }
};

// What a gate does to a vector. A closed ReLU gives exactly 0, where a product would turn -inf into
// NaN.
template <class T, bool Leaky>
struct Gated {
  T negative_slope;

  MONOFAST_INLINE Vec<T> closed(Vec<T> v) const { return Leaky ? v * negative_slope : Vec<T>{}; }
  MONOFAST_INLINE Vec<T> activate(Vec<T> z) const { return where_positive_or_nan<T>(z, closed(z)); }
  // `v` times the derivative, for lanes whose masks start at bit `first`.
  MONOFAST_INLINE Vec<T> by_mask(Vec<T> v, uint64_t bits, int first) const {
    return where_set<T>(bits, first, v, closed(v));
  }
};

template <class T, class Body>
MONOFAST_INLINE void with_negative_slope(T negative_slope, Body&& body) {
  negative_slope == 0 ? body(Gated<T, false>{negative_slope})
                      : body(Gated<T, true>{negative_slope});
}

// Rows come in blocks of kBlock, so any subset of a block's rows fits in one word.
using RowSet = uint64_t;

inline RowSet first_rows(int count) {
  return count >= kBlock ? ~RowSet{0} : (RowSet{1} << count) - 1;
}

template <class Body>
MONOFAST_INLINE void for_each_row(RowSet rows, Body&& body) {
  for (; rows; rows &= rows - 1) body(__builtin_ctzll(rows));
}

}  // namespace monofast::MONOFAST_ISA
