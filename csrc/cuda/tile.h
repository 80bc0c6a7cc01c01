// What a block of threads does with a tile of rows in shared memory. `A` is the arithmetic.
//
// Tiles are padded with zeros to whole blocks of columns and to a multiple of kWarpRows rows.
// Every thread of the block must make each call, and none of them contains a barrier.
#pragma once

#include <cstring>

#include "cuda/arithmetic.h"

namespace monofast::cuda {

template <class T>
constexpr int kPerVector = sizeof(uint4) / sizeof(T);

template <class T>
constexpr int kVectorsPerBlock = kBlockSize / kPerVector<T>;

template <class T>
MONOFAST_HOST_DEVICE constexpr int tile_stride(int width) {
  return blocks_in(width) * kBlock + kPerVector<T>;
}

inline int tile_row_bytes(DType dtype, int width) {
  return dtype == DType::kFloat32 ? 4 * tile_stride<float>(width)
                                  : 2 * tile_stride<uint16_t>(width);
}

MONOFAST_DEVICE int padded_rows(int rows) { return (rows + kWarpRows - 1) & -kWarpRows; }

// Calls visit(row, column) at the start of every 16 bytes of a padded tile.
template <class T, int kUnroll = 2, class Visit>
MONOFAST_DEVICE void for_each_vector(int rows, int width, Visit visit) {
  const unsigned per_row = blocks_in(width) * (kBlock / kPerVector<T>);
#pragma unroll kUnroll
  for (unsigned i = thread_index(); i < padded_rows(rows) * per_row; i += thread_count()) {
    visit(static_cast<int>(i / per_row), static_cast<int>(i % per_row) * kPerVector<T>);
  }
}

template <class A>
MONOFAST_DEVICE void store_vector(typename A::T* to,
                                  typename A::T (&values)[kPerVector<typename A::T>]) {
#pragma unroll
  for (auto& value : values) value = A::operand(value);
  uint4 vector;
  memcpy(&vector, values, sizeof vector);
  *reinterpret_cast<uint4*>(to) = vector;
}

// Rows in global memory, at any alignment.
template <class T>
struct GlobalRows {
  T* data;
  int rows, width;

  // Reads 16 bytes, with zeros for whatever lies outside.
  MONOFAST_DEVICE void read(T (&values)[kPerVector<T>], int row, int column) const {
    const int start = row * width + column;
    if (holds_aligned_vector(row, column)) {
      const uint4 vector = __ldg(reinterpret_cast<const uint4*>(data + start));
      memcpy(values, &vector, sizeof vector);
      return;
    }
#pragma unroll
    for (int i = 0; i < kPerVector<T>; ++i) {
      values[i] = row < rows && column + i < width ? __ldg(data + start + i) : T{0};
    }
  }

  // Writes 16 bytes, except for whatever lies outside.
  MONOFAST_DEVICE void write(uint4 vector, int row, int column) const {
    const int start = row * width + column;
    if (holds_aligned_vector(row, column)) {
      *reinterpret_cast<uint4*>(data + start) = vector;
      return;
    }
    T values[kPerVector<T>];
    memcpy(values, &vector, sizeof vector);
#pragma unroll
    for (int i = 0; i < kPerVector<T>; ++i) {
      if (row < rows && column + i < width) data[start + i] = values[i];
    }
  }

  // Call it on the next tile's rows, so that loading them overlaps the work on this tile.
  MONOFAST_DEVICE void prefetch() const {
    constexpr int kPerFetch = 64 / sizeof(T);
#pragma unroll 1
    for (int i = thread_index() * kPerFetch; i < rows * width; i += thread_count() * kPerFetch) {
      ptx::prefetch_to_l2(data + i);
    }
  }

 private:
  MONOFAST_DEVICE bool holds_aligned_vector(int row, int column) const {
    return reinterpret_cast<uintptr_t>(data) % sizeof(uint4) == 0 && width % kPerVector<T> == 0 &&
           row < rows && column < width;
  }
};

// The rows of the batch that one tile takes.
struct RowSpan {
  int64_t first;
  int count;

  // Empty if it would start at or after `end`.
  static MONOFAST_DEVICE RowSpan from(int64_t first, int64_t end, int tile_rows) {
    if (first >= end) return {0, 0};
    return {first, end - first < tile_rows ? static_cast<int>(end - first) : tile_rows};
  }

  template <class T>
  MONOFAST_DEVICE GlobalRows<T> of(const void* array, int width) const {
    return {static_cast<T*>(const_cast<void*>(array)) + first * width, count, width};
  }
};

// Calls visit(span, next) for this block's tiles; the last `next` is empty.
template <class Visit>
MONOFAST_DEVICE void for_each_tile(int64_t rows, int tile_rows, Visit visit) {
  const int stride = gridDim.x * tile_rows;
  for (int64_t first = blockIdx.x * tile_rows; first < rows; first += stride) {
    visit(RowSpan::from(first, rows, tile_rows), RowSpan::from(first + stride, rows, tile_rows));
  }
}

// Copies rows into a tile, and calls inspect(row, value) on each value.
template <class A, class Inspect>
MONOFAST_DEVICE void load_tile(Tile<typename A::T> tile, GlobalRows<typename A::T> from,
                               Inspect inspect) {
  using T = typename A::T;
  for_each_vector<T>(from.rows, from.width, [&](int row, int column) {
    T values[kPerVector<T>];
    from.read(values, row, column);
#pragma unroll
    for (T value : values) inspect(row, A::widen(value));
    store_vector<A>(tile.at(row, column), values);
  });
}

template <class A>
MONOFAST_DEVICE void load_tile(Tile<typename A::T> tile, GlobalRows<typename A::T> from) {
  load_tile<A>(tile, from, [](int, float) {});
}

template <class T>
MONOFAST_DEVICE void write_tile(Tile<T> tile, GlobalRows<T> to) {
  for_each_vector<T>(to.rows, to.width, [&](int row, int column) {
    to.write(*reinterpret_cast<const uint4*>(tile.at(row, column)), row, column);
  });
}

// A warp's sums for 32 rows and 16 columns of a product. A lane has 4 rows and 4 columns of them.
struct Strip {
  Fragment (&sums)[2];
  int first_row, first_column;
  Lane lane;

  MONOFAST_DEVICE int row(int r) const { return first_row + lane.quad() + 8 * r; }
  MONOFAST_DEVICE int column(int c) const {
    return first_column + 2 * lane.in_quad() + column_offset(c);
  }
  static MONOFAST_DEVICE constexpr int column_offset(int c) { return 8 * (c / 2) + c % 2; }
  MONOFAST_DEVICE float& at(int r, int c) const {
    return sums[r / 2].value[4 * (c / 2) + 2 * (r % 2) + c % 2];
  }

  // Calls visit(r, c) for each of the lane's sums.
  template <class Visit>
  static MONOFAST_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < 16; ++i) visit(i / 4, i % 4);
  }

  template <class A>
  MONOFAST_DEVICE void store(Tile<typename A::T> tile) const {
#pragma unroll
    for (int i = 0; i < 16; i += 2) {
      const int r = i / 4, c = i % 4;
      A::store_pair(tile.at(row(r), column(c)), at(r, c), at(r, c + 1));
    }
  }

  // Writes the part that lies inside `to`.
  template <class A>
  MONOFAST_DEVICE void write(GlobalRows<typename A::T> to) const {
    for_each([&](int r, int c) {
      if (row(r) >= to.rows || column(c) >= to.width) return;
      to.data[row(r) * to.width + column(c)] = A::narrow(at(r, c));
    });
  }
};

// The right-hand side of a product.
struct Weights {
  const uint4* packed;  // [out, in]
  int in, out;
  // Null, or a column of a matrix that was packed for Float32.
  const float4* bias = nullptr;
  int bias_stride = kVectorsPerBlock<float>;  // from one block of outputs to the next

  MONOFAST_DEVICE void add_bias(const Strip& strip) const {
    if (!bias) return;
    const int block = blocks_in(strip.first_column);
    const float4 terms = __ldg(bias + (block * bias_stride + strip.lane.in_quad()));
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      strip.at(r, 0) += terms.x, strip.at(r, 1) += terms.y;
      strip.at(r, 2) += terms.z, strip.at(r, 3) += terms.w;
    }
  }
};

// Calls use(vectors) for each step along N blocks of outputs. Weights go from the cache straight to
// registers, some steps ahead of their use.
template <class A, int N, class Use>
MONOFAST_DEVICE void stream_weights(const Weights& weights, int first_block, Lane lane, Use use) {
  using T = typename A::T;
  const int per_output_block = blocks_in(weights.in) * kVectorsPerBlock<T>;
  const uint4* next[N];
#pragma unroll
  for (int n = 0; n < N; ++n) {
    next[n] = weights.packed + ((first_block + n) * per_output_block + lane.index());
  }
  const auto load = [&](uint4(&vectors)[N], bool wanted) {
#pragma unroll
    for (int n = 0; n < N; ++n) {
      ptx::load_if(wanted, vectors[n], next[n]);
      next[n] += kWarp;
    }
  };
  int steps = blocks_in(weights.in) * (kBlock / kPerStep<T>);
  uint4 ahead[A::kStepsAhead][N] = {};
#pragma unroll
  for (int i = 0; i < A::kStepsAhead; ++i) load(ahead[i], i < steps);
  // The exit after every step also keeps the compiler from gathering the loads at the loop's end,
  // where each would be waited for at once.
#pragma unroll 1
  for (;;) {
#pragma unroll
    for (auto& vectors : ahead) {
      if constexpr (A::kStepsAhead == 1) {
        uint4 current[N];
        memcpy(current, vectors, sizeof current);
        load(vectors, steps > 1);
        use(current);
      } else {
        use(vectors);
        load(vectors, steps > A::kStepsAhead);
      }
      if (--steps == 0) return;
    }
  }
}

// Divides a [rows, columns] result among the warps. Each visit(row, block, both) covers 32 rows of
// that block of columns, and of the next block if `both`.
template <class Visit>
MONOFAST_DEVICE void for_each_task(int rows, int columns, bool may_pair, Visit visit) {
  const unsigned row_groups = static_cast<unsigned>(padded_rows(rows)) / kWarpRows;
  const int blocks = blocks_in(columns);
  const bool paired = may_pair && static_cast<int>(row_groups) * blocks > warp_count();
  const unsigned tasks = row_groups * (paired ? (blocks + 1) >> 1 : blocks);
  for (unsigned task = uniform_warp_index(); task < tasks; task += warp_count()) {
    const int block = task / row_groups << paired;
    visit(static_cast<int>(task % row_groups) * kWarpRows, block, paired && block + 1 < blocks);
  }
}

// Computes in * weights' + bias, and hands each Strip of it to `finish`. Taking two strips at once
// halves the reads of `in`, and is done unless it would leave warps idle. `step` stands in for
// A::multiply.
template <class A, class Step, class Finish>
MONOFAST_DEVICE void multiply_tile(Tile<typename A::T> in, int rows, const Weights& weights,
                                   Step step, Finish finish) {
  using T = typename A::T;
  for_each_task(rows, weights.out, true, [&](int row, int block, bool both) {
    const Lane lane;
    Fragment sums[2][2] = {};
    Tile<T> rest{in.at(row, 0), in.stride};
    const auto add = [&](const auto& vectors) {
      step(sums, rest, vectors, lane);
      rest.data += kPerStep<T>;
    };
    const auto complete = [&](int n) {
      const Strip strip{sums[n], row, (block + n) * kBlock, lane};
      weights.add_bias(strip);
      if (strip.first_column + kBlock > weights.out) {  // an infinite input left NaN in the padding
        Strip::for_each([&](int r, int c) {
          if (strip.column(c) >= weights.out) strip.at(r, c) = 0;
        });
      }
      finish(strip);
    };
    if (both) {
      stream_weights<A, 2>(weights, block, lane, add);
      complete(1);
    } else {
      stream_weights<A, 1>(weights, block, lane, add);
    }
    complete(0);
  });
}

template <class A, class Finish>
MONOFAST_DEVICE void multiply_tile(Tile<typename A::T> in, int rows, const Weights& weights,
                                   Finish finish) {
  const auto step = [](auto&... arguments) { A::multiply(arguments...); };
  multiply_tile<A>(in, rows, weights, step, finish);
}

}  // namespace monofast::cuda
