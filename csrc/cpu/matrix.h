// The kernels' own matrices, and the copies between them and a job's arrays.
#pragma once

#include "cpu/kernel.h"
#include "jobs/half.h"

namespace monofast::MONOFAST_ISA {

// Products advance in square blocks of this size: one word of mask bits, and a block of the right
// operand that stays in the L1 cache.
constexpr int kBlock = 64;
// The most vectors of a row that one kernel call keeps in registers.
constexpr int kStripVectors = 8;
template <class T>
constexpr int kStrip = kStripVectors * kLanes<T>;
template <class T>
constexpr int kPanel = std::max(kBlock, kStrip<T>);

// Moving an element costs about as much as this many multiply-adds.
constexpr int kCopyCost = 16;

// Columns run across the vector lanes. They are stored in panels, so that a block is compact in
// memory at any width, and rows are padded to whole vectors.
template <class T>
struct Matrix {
  T* data = nullptr;
  int rows = 0, cols = 0;
  int64_t row_stride = 0, panel_stride = 0;

  static Matrix uninitialised(Arena& arena, int rows, int cols) {
    const int64_t stride = std::min(kPanel<T>, round_up(cols, kLanes<T>));
    Matrix matrix{nullptr, rows, cols, stride, stride * rows};
    matrix.data = arena.uninitialised<T>(matrix.storage());
    return matrix;
  }

  static Matrix zeros(Arena& arena, int rows, int cols) {
    Matrix matrix = uninitialised(arena, rows, cols);
    matrix.clear();
    return matrix;
  }

  // A plain row-major array. Unless its rows are padded, it can only be a left operand.
  static Matrix view(const T* data, int rows, int cols, int64_t row_stride) {
    return {const_cast<T*>(data), rows, cols, row_stride, kPanel<T>};
  }

  int64_t storage() const { return panel_stride * ceil_div(cols, kPanel<T>); }
  void clear() const { std::fill_n(data, storage(), T{}); }

  T* at(int64_t row, unsigned col) const {
    return data + col / kPanel<T> * panel_stride + row * row_stride + col % kPanel<T>;
  }

  Matrix top(int count) const { return {data, count, cols, row_stride, panel_stride}; }

  Matrix from_row(int row, int count) const {
    return {at(row, 0), count, cols, row_stride, panel_stride};
  }

  // A view that repeats one row `count` times.
  Matrix repeat(int row, int count) const { return {at(row, 0), count, cols, 0, panel_stride}; }
};

// Calls body(first, count) for consecutive runs of at most `step` in [begin, end).
template <class Int, class Body>
MONOFAST_INLINE void for_runs(Int begin, Int end, int step, Body&& body) {
  for (Int first = begin; first < end; first += step) {
    body(first, static_cast<int>(std::min<Int>(step, end - first)));
  }
}

// A job's array as a matrix: any strides, any floating dtype, optionally a subset of rows or
// columns.
struct Array {
  void* data;
  DType dtype;
  int rows, cols;
  int64_t row_stride, col_stride = 1, offset = 0;
  const int32_t *row_index = nullptr, *col_index = nullptr;

  // Rows [first, first + rows) of a contiguous array.
  static Array of(const void* data, DType dtype, int rows, int cols, int64_t first = 0) {
    return {const_cast<void*>(data), dtype, rows, cols, cols, 1, first * cols};
  }

  Array columns(const int32_t* index, int count) const {
    return {data, dtype, rows, count, row_stride, col_stride, offset, row_index, index};
  }

  // Only for an array that does not select rows or columns by index.
  int64_t index(int row, int col) const { return offset + row * row_stride + col * col_stride; }

  // Also only for an array that does not select by index.
  Array column_range(int first, int count) const {
    return {data, dtype, rows, count, row_stride, col_stride, index(0, first)};
  }

  Array transposed() const {
    return {data, dtype, cols, rows, col_stride, row_stride, offset, col_index, row_index};
  }

  void clear() const {
    const size_t bytes = size_of(dtype);
    std::memset(static_cast<char*>(data) + offset * bytes, 0, bytes * rows * cols);
  }
};

// Copies rows [begin, end) of `from`, and zeroes their padding.
template <class T>
void read_rows(const Array& from, const Matrix<T>& to, int begin, int end);

template <class T>
void write_rows(const Matrix<T>& from, const Array& to, int begin, int end);

template <class T>
Matrix<T> pack(const Context& context, Arena& arena, const Array& from);

// Whether a matrix is free of NaN and infinity.
template <class T>
bool all_finite(const Matrix<T>& matrix);

// The tasks of a backward pass. Each accumulates its rows into its own `gradient_size` numbers.
// Large batches get more tasks than threads, so that each sum stays accurate in float32.
inline Tasks gradient_tasks(const Context& context, int64_t rows, int64_t cost,
                            int64_t gradient_size) {
  constexpr int64_t kRowsPerSum = 8192, kSpareElements = 1 << 20;
  const int64_t wanted = std::min(rows / kRowsPerSum, kSpareElements / gradient_size);
  return {rows, cost, round_up(std::max<int64_t>(wanted, 1), context.threads)};
}

// Writes the sum of `parts`, added in order, to `to`. Overwrites the first of them.
template <class T>
void write_sum(const Context& context, const std::vector<Matrix<T>>& parts, const Array& to);

// Likewise for part(0), ..., part(count - 1).
template <class T, class Part>
void write_sum(const Context& context, int count, Part&& part, const Array& to) {
  std::vector<Matrix<T>> parts(count);
  for (int i = 0; i < count; ++i) parts[i] = part(i);
  write_sum(context, parts, to);
}

}  // namespace monofast::MONOFAST_ISA
