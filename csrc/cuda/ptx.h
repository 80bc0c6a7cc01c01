// Every PTX instruction that the kernels use. tests/cuda/shim/cuda/ptx.h is its emulated twin.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace monofast::cuda::ptx {

// The block's dynamic shared memory. Kernels declare no other.
__device__ __forceinline__ char* shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

// Reads threadIdx.x in a way that the compiler cannot hoist.
__device__ __forceinline__ unsigned thread_index_here() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(address)));
}

// A predicated read-only load from global memory, which the compiler cannot move.
__device__ __forceinline__ void load_if(bool wanted, uint4& to, const uint4* from) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(to.x), "+r"(to.y), "+r"(to.z), "+r"(to.w)
      : "l"(__cvta_generic_to_global(from)), "r"(static_cast<int>(wanted)));
}

// Rounds to nearest and puts `low` in the low half.
__device__ __forceinline__ uint32_t pack_bf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ uint32_t pack_f16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ float widen_f16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Keeps NaN, and turns -0 into +0.
__device__ __forceinline__ float relu(float value) {
  float result;
  asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"(result) : "f"(value));
  return result;
}

// Tensor cores truncate an operand that was not rounded first, which would bias every sum.
__device__ __forceinline__ float round_tf32(float value) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return __uint_as_float(bits);
}

// Loads four matrices of 8 rows by 16 bytes from shared memory. Lane l names row l % 8 of matrix
// l / 8, and receives word l % 4 of row l / 4 of each.
__device__ __forceinline__ void load_matrices(uint32_t (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(row)))
               : "memory");
}

// The same, with each matrix of 16-bit elements transposed.
__device__ __forceinline__ void load_matrices_transposed(uint32_t (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(row)))
               : "memory");
}

// c[16, 8] += a[16, k] b[k, 8] across a warp, where k spans 32 bytes; `c` is four floats.
#define MONOFAST_DEFINE_MMA(name, shape, type)                                          \
  __device__ __forceinline__ void name(float* c, const uint32_t (&a)[4], uint32_t b0,   \
                                       uint32_t b1) {                                   \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));       \
  }
MONOFAST_DEFINE_MMA(mma_bf16, "m16n8k16", "bf16")
MONOFAST_DEFINE_MMA(mma_f16, "m16n8k16", "f16")
MONOFAST_DEFINE_MMA(mma_tf32, "m16n8k8", "tf32")
#undef MONOFAST_DEFINE_MMA

}  // namespace monofast::cuda::ptx
