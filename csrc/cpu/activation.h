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
  void activate(const Matrix<T>& z) const;

  // to = from, times the activation's derivative.
  void pass(const Matrix<T>& from, const Matrix<T>& to) const;
};

}  // namespace monofast::MONOFAST_ISA
