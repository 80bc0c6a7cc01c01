// A thread's place in its block, and what a warp computes together. Grids are one-dimensional.
#pragma once

#include "cuda/ptx.h"

#define MONOFAST_DEVICE __device__ __forceinline__

namespace monofast::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

MONOFAST_DEVICE int thread_index() { return threadIdx.x; }
MONOFAST_DEVICE int thread_count() { return blockDim.x; }
MONOFAST_DEVICE int lane_index() { return threadIdx.x % kWarp; }
MONOFAST_DEVICE int warp_index() { return threadIdx.x / kWarp; }
MONOFAST_DEVICE int warp_count() { return blockDim.x / kWarp; }

// The same, for a whole warp to call. The shuffle tells the compiler that its lanes agree, so that
// loops on the result use scalar registers and carry no code for divergence.
MONOFAST_DEVICE int uniform_warp_index() { return __shfl_sync(kAllLanes, warp_index(), 0); }

// A thread's indices, read afresh for the addresses of one product. With plain threadIdx, the
// compiler would compute every product's addresses at the start of the kernel, and hold them in
// registers that the sums need.
class Lane {
 public:
  MONOFAST_DEVICE Lane() : thread_(ptx::thread_index_here()) {}

  MONOFAST_DEVICE int index() const { return thread_ % kWarp; }
  MONOFAST_DEVICE int warp() const { return thread_ / kWarp; }
  // Tensor cores see a warp as 8 quads of 4 lanes.
  MONOFAST_DEVICE int quad() const { return thread_ % kWarp / 4; }
  MONOFAST_DEVICE int in_quad() const { return thread_ % 4; }

 private:
  unsigned thread_;
};

// Combines the lanes whose indices differ only in the bits from kFirst up to, not including, kEnd.
// Each of them receives the result, in an order that never varies.
template <int kFirst = 1, int kEnd = kWarp, class T, class Combine>
MONOFAST_DEVICE T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int bit = kFirst; bit < kEnd; bit *= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, bit));
  }
  return value;
}

template <int kFirst = 1, class T>
MONOFAST_DEVICE T warp_sum(T value) {
  return warp_reduce<kFirst>(value, [](T a, T b) { return a + b; });
}

// The sum over the block, in every thread. `per_warp` is shared memory for one value per warp.
template <class T>
MONOFAST_DEVICE T block_sum(T value, T* per_warp) {
  value = warp_sum(value);
  if (lane_index() == 0) per_warp[warp_index()] = value;
  __syncthreads();
  value = lane_index() < warp_count() ? per_warp[lane_index()] : T{0};
  __syncthreads();
  return warp_sum(value);
}

MONOFAST_DEVICE int64_t grid_thread_index() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

MONOFAST_DEVICE bool is_finite(float value) { return fabsf(value) < __uint_as_float(0x7f800000); }
MONOFAST_DEVICE float not_a_number() { return __uint_as_float(0x7fffffff); }

}  // namespace monofast::cuda
