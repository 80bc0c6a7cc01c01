// Matrix products on a tile of rows.
//
// After a ReLU about half of the left operand is zero, and its mask says which half. The sparse
// kernel walks the set bits and so does half the multiply-adds of any dense product. Both kernels
// add the same terms in the same order, so the choice between them never changes a result.
#pragma once

#include "cpu/matrix.h"

namespace monofast::MONOFAST_ISA {

// One bit per element of a matrix: column j of a row is bit j % 64 of its word j / 64.
struct Bits {
  uint64_t* words = nullptr;
  int64_t row_stride = 0;

  uint64_t& at(int64_t row, int col) const { return words[row * row_stride + col / kBlock]; }
};

// c = a b + addend, where `addend` is empty, is c itself, or is a repeated row. If `nonzero` has
// words, every element of `a` whose bit is clear must be zero.
template <class T>
void multiply(const Matrix<T>& a, Bits nonzero, const Matrix<T>& b, const Matrix<T>& c,
              const Matrix<T>& addend = {});

// Whether a product has too few columns to fill a vector, so that `multiply_dots` is faster. The
// choice ignores the number of rows, so that a row's result does not depend on its batch.
template <class T>
constexpr bool is_thin(int terms, int cols) {
  return int64_t{2} * cols * (terms / kLanes<T> + 4) <= terms;
}

// c = a transpose(b) + bias, with the terms across the vector lanes. `bias` has no data or one row.
template <class T>
void multiply_dots(const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c,
                   const Matrix<T>& bias);

// c += transpose(a) b, the shape of a weight gradient.
template <class T>
void add_outer_products(const Matrix<T>& a, Bits nonzero, const Matrix<T>& b, const Matrix<T>& c);

// Adds the sum of the rows of `b` to the first row of `c`.
template <class T>
void add_rows(const Matrix<T>& b, const Matrix<T>& c);

}  // namespace monofast::MONOFAST_ISA
