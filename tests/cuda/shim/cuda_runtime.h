// Stands in for the toolkit's header, so that a host compiler can build the kernels' own source.
// It has only what the kernels may use: a call that allocates or synchronises does not compile.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>

#include "scheduler.h"

#define CUDART_VERSION 13000
#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)

#define threadIdx shim::thread_index
#define blockIdx shim::block_index
#define blockDim shim::block_size
#define gridDim shim::grid_size

// UBSan checks these alignments, which the hardware demands.
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline uint32_t __funnelshift_l(uint32_t low, uint32_t high, int shift) {
  return (uint64_t{high} << 32 | low) << shift >> 32;
}
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline void atomicAdd(float* to, float value) { *to += value; }

template <class T>
T __ldg(const T* from) {
  const uintptr_t offset = uintptr_t(from) - uintptr_t(shim::shared_memory);
  if (offset < shim::shared_bytes) shim::fail("__ldg reads shared memory");
  return *from;
}

namespace shim {
uint64_t shuffle(unsigned lanes, uint64_t value, int from, Site site);
unsigned ballot(unsigned lanes, bool vote, Site site);
}  // namespace shim

#define __syncthreads() shim::block_barrier(shim::Site::here())
#define __syncwarp() shim::warp_collective(nullptr, nullptr, shim::Site::here())
#define __ballot_sync(lanes, vote) shim::ballot(lanes, vote, shim::Site::here())

template <class T>
T __shfl_sync(unsigned lanes, T value, int from, shim::Site site = shim::Site::here()) {
  uint64_t word = 0;
  memcpy(&word, &value, sizeof value);
  word = shim::shuffle(lanes, word, from, site);
  memcpy(&value, &word, sizeof value);
  return value;
}

#define __shfl_xor_sync(lanes, value, bits) __shfl_sync(lanes, value, threadIdx.x % 32 ^ (bits))

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorInvalidDevice };
enum cudaDeviceAttr {
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxSharedMemoryPerMultiprocessor,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrReservedSharedMemoryPerBlock,
};
enum { cudaEnableDefault, cudaFuncAttributeMaxDynamicSharedMemorySize };
struct cudaFuncAttributes {};
using cudaStream_t = struct Stream*;
struct dim3 {
  explicit dim3(unsigned x) : x(x) {}
  unsigned x;
};

cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel);
cudaError_t cudaFuncSetAttribute(const void* kernel, int attribute, int value);
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, int version,
                                             int flags);

namespace shim {
cudaError_t launch(const void* kernel, dim3 grid, dim3 block, size_t shared, cudaStream_t stream,
                   const std::function<void()>& body);

template <class Parameters>
void call(void (*kernel)(Parameters), void* parameters) {
  kernel(*static_cast<Parameters*>(parameters));
}
}  // namespace shim

template <class Kernel>
cudaError_t cudaLaunchKernel(Kernel* kernel, dim3 grid, dim3 block, void** arguments, size_t shared,
                             cudaStream_t stream) {
  return shim::launch(reinterpret_cast<const void*>(kernel), grid, block, shared, stream,
                      [=] { shim::call(kernel, arguments[0]); });
}
