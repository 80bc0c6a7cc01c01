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

  // One row, seen `count` times.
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

  Array transposed() const {
    return {data, dtype, cols, rows, col_stride, row_stride, offset, col_index, row_index};
  }

  void clear() const {
    const size_t bytes = dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
    std::memset(static_cast<char*>(data) + offset * bytes, 0, bytes * rows * cols);
  }

  // Calls body(element of `matrix`, index into data, dtype) over rows [begin, end). The branches
  // give each common case its own loop, which the compiler then vectorises.
  template <class T, class Body>
  MONOFAST_INLINE void zip(const Matrix<T>& matrix, int begin, int end, Body&& body) const {
    const auto loop = [&](DType type) __attribute__((always_inline)) {
      for_runs(0, cols, kPanel<T>, [&](int first, int count) __attribute__((always_inline)) {
        const int64_t step = col_stride;
        for (int r = begin; r < end; ++r) {
          T* __restrict row = matrix.at(r, first);
          const int64_t start = offset + (row_index ? row_index[r] : r) * row_stride;
          if (col_index) {
            for (int j = 0; j < count; ++j) body(row[j], start + col_index[first + j] * step, type);
          } else if (step == 1) {
            for (int j = 0; j < count; ++j) body(row[j], start + first + j, type);
          } else {
            for (int j = 0; j < count; ++j) body(row[j], start + (first + j) * step, type);
          }
        }
      });
    };
    if (sizeof(T) == 8 || dtype == DType::kFloat32) return loop(DType::kFloat32);
    dtype == DType::kBFloat16 ? loop(DType::kBFloat16) : loop(DType::kFloat16);
  }
};

// Copies rows [begin, end) of `from`, and zeroes their padding.
template <class T>
void read_rows(const Array& from, const Matrix<T>& to, int begin, int end) {
  if (const int tail = from.cols % kLanes<T>) {
    for (int r = begin; r < end; ++r) store(to.at(r, from.cols - tail), Vec<T>{});
  }
  from.zip(to, begin, end, [data = from.data](T& element, int64_t i, DType dtype) {
    element = read_element<T>(data, dtype, i);
  });
}

template <class T>
void write_rows(const Matrix<T>& from, const Array& to, int begin, int end) {
  to.zip(from, begin, end, [data = to.data](T& element, int64_t i, DType dtype) {
    write_element(data, dtype, i, element);
  });
}

// Moving an element costs about as much as this many multiply-adds.
constexpr int kCopyCost = 16;

template <class T>
Matrix<T> pack(const Context& context, Arena& arena, const Array& from) {
  const auto to = Matrix<T>::uninitialised(arena, from.rows, from.cols);
  Tasks(from.rows, int64_t{kCopyCost} * from.cols, context.threads)
      .run(context, [&](int, int begin, int end) {
        // A cache line's worth of rows at a time keeps a transposing read inside the L1 cache.
        for_runs(begin, end, 16, [&](int first, int n) { read_rows(from, to, first, first + n); });
      });
  return to;
}

// Whether a matrix is free of NaN and infinity.
template <class T>
bool all_finite(const Matrix<T>& matrix) {
  Flags<T> bad{};
  for_runs(0, matrix.cols, kPanel<T>, [&](int first, int count) {
    for (int r = 0; r < matrix.rows; ++r) {
      const T* row = matrix.at(r, first);
      for (int j = 0; j < count; j += kLanes<T>) bad |= load(row + j) * 0 != 0;
    }
  });
  return bits_of<T>(bad) == 0;
}

// The tasks of a backward pass, each of which sums its rows into `gradient_size` numbers of its
// own. Past one per thread, more tasks keep those sums short enough to stay accurate in float32.
inline Tasks gradient_tasks(const Context& context, int64_t rows, int64_t cost,
                            int64_t gradient_size) {
  constexpr int64_t kRowsPerSum = 8192, kSpareElements = 1 << 20;
  const int64_t wanted = std::min(rows / kRowsPerSum, kSpareElements / gradient_size);
  return {rows, cost, round_up(std::max<int64_t>(wanted, 1), context.threads)};
}

// Writes part(0) + ... + part(count - 1), added in that order, to `to`. Overwrites part(0).
template <class T, class Part>
void write_sum(const Context& context, int count, Part&& part, const Array& to) {
  const Matrix<T> total = part(0);
  Tasks(to.rows, int64_t{kCopyCost} * to.cols * count, context.threads)
      .run(context, [&](int, int begin, int end) {
        for_runs(begin, end, 16, [&](int top, int rows) {
          for (int i = 1; i < count; ++i) {
            const Matrix<T> term = part(i);
            for_runs(0, to.cols, kPanel<T>, [&](int first, int cols) {
              for (int r = top; r < top + rows; ++r) {
                T* sum = total.at(r, first);
                const T* row = term.at(r, first);
                for (int j = 0; j < cols; j += kLanes<T>) {
                  store(sum + j, load(sum + j) + load(row + j));
                }
              }
            });
          }
          write_rows(total, to, top, top + rows);
        });
      });
}

}  // namespace monofast::MONOFAST_ISA
