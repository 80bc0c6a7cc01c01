// The emulated twin of csrc/cuda/ptx.h, which it hides by coming first on the include path.
#pragma once

#include <cuda_runtime.h>

namespace shim {

enum class Format { kBFloat16, kFloat16, kTf32 };

uint16_t narrow(Format format, float value);
float widen(Format format, uint32_t bits);
void load_matrices(uint32_t* words, const void* row, bool transposed, Site site);
void mma(Format format, float* c, const uint32_t* a, uint32_t b0, uint32_t b1, Site site);

}  // namespace shim

namespace monofast::cuda::ptx {

using shim::Format;
using shim::Site;

inline char* shared_memory() { return shim::shared_memory; }

inline unsigned thread_index_here() { return threadIdx.x; }

// A acc read, so that AddressSanitizer checks the address.
inline void prefetch_to_l2(const void* address) {
  [[maybe_unused]] volatile char byte = *static_cast<const char*>(address);
}

inline void load_if(bool wanted, uint4& to, const uint4* from) {
  if (wanted) to = __ldg(from);
}

inline uint32_t pack_bf16(float low, float high) {
  return narrow(Format::kBFloat16, low) | uint32_t{narrow(Format::kBFloat16, high)} << 16;
}

inline uint32_t pack_f16(float low, float high) {
  return narrow(Format::kFloat16, low) | uint32_t{narrow(Format::kFloat16, high)} << 16;
}

inline float widen_f16(uint16_t bits) { return widen(Format::kFloat16, bits); }

inline float relu(float value) { return isnan(value) ? NAN : value > 0 ? value : 0; }

// To nearest, with ties away from zero.
inline float round_tf32(float value) {
  return isnan(value) ? NAN : __uint_as_float((__float_as_uint(value) + 0x1000) & ~0x1fffu);
}

inline void load_matrices(uint32_t (&words)[4], const void* row, Site site = Site::here()) {
  shim::load_matrices(words, row, false, site);
}

inline void load_matrices_transposed(uint32_t (&words)[4], const void* row,
                                     Site site = Site::here()) {
  shim::load_matrices(words, row, true, site);
}

inline void mma_bf16(float* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  mma(Format::kBFloat16, c, a, b0, b1, Site::here());
}

inline void mma_f16(float* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  mma(Format::kFloat16, c, a, b0, b1, Site::here());
}

inline void mma_tf32(float* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  mma(Format::kTf32, c, a, b0, b1, Site::here());
}

}  // namespace monofast::cuda::ptx
