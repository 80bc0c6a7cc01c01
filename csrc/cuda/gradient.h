// Weight gradients, without atomics and so repeatable bit for bit. Each block of threads adds its
// tiles into sums of its own, which stay in the L2 cache; a last launch adds those in a fixed
// order.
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

// One block of threads' access to its sums.
template <class A>
class GradientAccumulator {
  using T = typename A::T;

 public:
  MONOFAST_DEVICE explicit GradientAccumulator(const GradientSums& all) : all_(all) {}

  // Adds scale * left' right to the result that starts at `first_block`, unless that is -1.
  MONOFAST_DEVICE void add(int first_block, Tile<T> left, int left_width, Tile<T> right,
                           int right_width, int rows, float scale = 1) const {
    if (first_block < 0) return;
    const int m = blocks_in(left_width), n = blocks_in(right_width);
    // Squares of four blocks halve the reads, unless they would leave most warps idle.
    if (m > 1 && n > 1 && m * n >= 2 * warp_count()) {
      add_squares<2>(first_block, left, m, right, n, rows, scale);
    } else {
      add_squares<1>(first_block, left, m, right, n, rows, scale);
    }
  }

  // Call after each tile, which must have added to every result once, and after the last.
  MONOFAST_DEVICE void end_tile() { used_ = true; }
  MONOFAST_DEVICE void end() const {
    if (thread_index() == 0) all_.used[blockIdx.x] = used_;
  }

 private:
  // A sum belongs to the same thread in every tile, so it needs no barrier.
  template <int N>
  MONOFAST_DEVICE void add_squares(int first_block, Tile<T> left, int left_blocks, Tile<T> right,
                                   int right_blocks, int rows, float scale) const {
    float4* const own = all_.sums + lane_index() +
                        (int64_t{blockIdx.x} * all_.blocks + first_block) * kVectorsPerBlock<float>;
    const unsigned per_row = (right_blocks + N - 1) / N;
    const unsigned tasks = (left_blocks + N - 1) / N * per_row;
    for (unsigned task = uniform_warp_index(); task < tasks; task += warp_count()) {
      const int m0 = task / per_row * N, n0 = task % per_row * N;
      Tile<T> lefts[N], rights[N];
#pragma unroll
      for (int i = 0; i < N; ++i) {  // past the edge, the last block is computed again and dropped
        lefts[i] = {left.at(0, min(m0 + i, left_blocks - 1) * kBlock), left.stride};
        rights[i] = {right.at(0, min(n0 + i, right_blocks - 1) * kBlock), right.stride};
      }
      Fragment sums[N][N] = {};
#pragma unroll 1
      for (int row = 0; row < rows; row += kBlock) A::outer(sums, lefts, rights, row);

      // All loads come before the first store, so that their latencies overlap.
      const auto for_each_vector = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < 2 * N * N; ++i) {
          const int m = i / (2 * N), n = i / 2 % N, half = i % 2;
          if (m0 + m >= left_blocks || n0 + n >= right_blocks) continue;
          visit(own + (((m0 + m) * right_blocks + n0 + n) * 2 + half) * kWarp,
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
