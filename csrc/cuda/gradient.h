// Weight gradients, without atomics and so repeatable bit for bit. Each block of threads
// accumulates its tiles into sums that it owns, which stay in the L2 cache. A last launch adds up
// the owners' sums in a fixed order.
#pragma once

#include "cuda/matrix.h"

namespace monofast::cuda {

struct GradientSums {
  float4* sums;  // [owners][blocks][2][kWarp]: each lane's Fragment, as two vectors
  int* used;     // [owners]: whether that block of threads had any tile
  int blocks;
};

struct Gradients {
  BlockList results;
  GradientSums partial;
  int owners;

  void reserve(Scratch& scratch, int64_t grid_blocks) {
    owners = static_cast<int>(grid_blocks);
    partial.blocks = results.blocks();
    scratch.reserve(partial.sums, grid_blocks * partial.blocks * kVectorsPerBlock<float>);
    scratch.reserve(partial.used, grid_blocks);
  }
};

// Adds up the owners' sums and writes the results.
void finish_gradients(const Context& context, DType dtype, const Gradients& gradients);

// One matrix among the sums.
struct Result {
  int first_block;  // -1 if it is not wanted
  int row_blocks, column_blocks;

  MONOFAST_DEVICE Result(int first_block, int rows, int columns)
      : first_block(first_block), row_blocks(blocks_in(rows)), column_blocks(blocks_in(columns)) {}
  MONOFAST_DEVICE bool holds(int m, int n) const { return m < row_blocks && n < column_blocks; }
  MONOFAST_DEVICE int block(int m, int n) const { return m * column_blocks + n; }
};

template <class T>
struct Factors {
  Tile<T> left, right;
};

// One block of threads' access to its sums.
template <class A>
class GradientAccumulator {
  using T = typename A::T;

 public:
  MONOFAST_DEVICE explicit GradientAccumulator(const GradientSums& all) : all_(all) {}

  // Adds scale * left' right to `result`.
  MONOFAST_DEVICE void add(Result result, Factors<T> factors, int rows, float scale = 1) const {
    add_squares(result, scale, [&](auto& sums, int m0, int n0) {
      multiply_square(sums, result, factors, m0, n0, rows);
    });
  }

  // Adds the product of `negative` to the cells that `signs` marks (see Packing), and that of
  // `others` to the rest.
  MONOFAST_DEVICE void add_by_sign(Result result, Factors<T> others, Factors<T> negative,
                                   const uint8_t* signs, int rows) const {
    add_squares(result, 1, [&](auto& sums, int m0, int n0) {
      constexpr int N = sizeof sums / sizeof sums[0];
      Fragment negative_sums[N][N] = {};
      multiply_square(sums, result, others, m0, n0, rows);
      multiply_square(negative_sums, result, negative, m0, n0, rows);
#pragma unroll
      for (int block = 0; block < N * N; ++block) {
        const int m = block / N, n = block % N;
        if (!result.holds(m0 + m, n0 + n)) continue;
        const uint32_t bits = __ldg(signs + result.block(m0 + m, n0 + n) * kWarp + lane_index());
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          if (bits & 1u << i) sums[m][n].value[i] = negative_sums[m][n].value[i];
        }
      }
    });
  }

  // Call `end_tile` after each tile, which must have added to every result once, and `end` after
  // the last tile.
  MONOFAST_DEVICE void end_tile() { used_ = true; }
  MONOFAST_DEVICE void end() const {
    if (thread_index() == 0) all_.used[blockIdx.x] = used_;
  }

 private:
  template <int N>
  static MONOFAST_DEVICE void multiply_square(Fragment (&sums)[N][N], Result result,
                                              Factors<T> factors, int m0, int n0, int rows) {
    const Lane lane;
    const auto [left, right] = factors;
    Tile<T> lefts[N], rights[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {  // past the edge, the last block is computed again and dropped
      lefts[i] = {left.at(0, min(m0 + i, result.row_blocks - 1) * kBlock), left.stride};
      rights[i] = {right.at(0, min(n0 + i, result.column_blocks - 1) * kBlock), right.stride};
    }
#pragma unroll 1
    for (int row = 0; row < rows; row += kBlock) {
      A::outer(sums, lefts, rights, lane);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        lefts[i].data += kBlock * left.stride;
        rights[i].data += kBlock * right.stride;
      }
    }
  }

  // compute(sums, m0, n0) fills the square of blocks that starts there.
  template <class Compute>
  MONOFAST_DEVICE void add_squares(Result result, float scale, Compute compute) const {
    if (result.first_block < 0) return;
    const int m = result.row_blocks, n = result.column_blocks;
    // Squares of four blocks halve the reads, unless they would leave most warps idle.
    if (m > 1 && n > 1 && m * n >= 2 * warp_count()) {
      add_squares_of<2>(result, scale, compute);
    } else {
      add_squares_of<1>(result, scale, compute);
    }
  }

  // A sum belongs to the same thread in every tile, so it needs no barrier.
  template <int N, class Compute>
  MONOFAST_DEVICE void add_squares_of(Result result, float scale, Compute compute) const {
    float4* const own =
        all_.sums + lane_index() +
        (int64_t{blockIdx.x} * all_.blocks + result.first_block) * kVectorsPerBlock<float>;
    const unsigned per_row = (result.column_blocks + N - 1) / N;
    const unsigned tasks = (result.row_blocks + N - 1) / N * per_row;
    for (unsigned task = uniform_warp_index(); task < tasks; task += warp_count()) {
      const int m0 = task / per_row * N, n0 = task % per_row * N;
      Fragment sums[N][N] = {};
      compute(sums, m0, n0);

      // All loads come before the first store, so that their latencies overlap.
      const auto for_each_vector = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < 2 * N * N; ++i) {
          const int m = i / (2 * N), n = i / 2 % N, half = i % 2;
          if (!result.holds(m0 + m, n0 + n)) continue;
          visit(own + (result.block(m0 + m, n0 + n) * 2 + half) * kWarp,
                sums[m][n].value + 4 * half);
        }
      };
      for_each_vector([&](const float4* stored, float* sum) {
        const float4 old = used_ ? *stored : make_float4(0, 0, 0, 0);
        sum[0] = fmaf(sum[0], scale, old.x), sum[1] = fmaf(sum[1], scale, old.y);
        sum[2] = fmaf(sum[2], scale, old.z), sum[3] = fmaf(sum[3], scale, old.w);
      });
      for_each_vector([](float4* stored, const float* sum) {
        *stored = make_float4(sum[0], sum[1], sum[2], sum[3]);
      });
    }
  }

  const GradientSums& all_;
  bool used_ = false;
};

// A tile with ones in every cell, whose outer product with another sums that one's rows.
template <class A>
MONOFAST_DEVICE Tile<typename A::T> make_ones(void* shared) {
  auto* ones = static_cast<typename A::T*>(shared);
  if (thread_index() < kBlock) ones[thread_index()] = A::narrow(1);
  return {ones, 0};
}
constexpr int kOnesBytes = kBlock * sizeof(float);

}  // namespace monofast::cuda
