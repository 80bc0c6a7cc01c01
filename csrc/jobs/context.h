// What every kernel call shares. A job is a plain description of one call: sizes and pointers to
// contiguous row-major arrays. The binding checks and fills it; each device's module runs it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#ifdef __CUDACC__
#define MONOFAST_HOST_DEVICE __host__ __device__
#else
#define MONOFAST_HOST_DEVICE
#endif

namespace monofast {

enum class DType { kFloat32, kFloat64, kBFloat16, kFloat16, kUInt8, kInt32, kInt64 };

constexpr int size_of(DType dtype) {
  if (dtype == DType::kFloat64 || dtype == DType::kInt64) return 8;
  if (dtype == DType::kFloat32 || dtype == DType::kInt32) return 4;
  return dtype == DType::kUInt8 ? 1 : 2;
}

// The accumulation type, in which sums over `dtype` are kept. Jobs mark arrays of it as "acc".
constexpr DType acc_dtype(DType dtype) {
  return dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

template <class Int>
MONOFAST_HOST_DEVICE constexpr Int ceil_div(Int a, int64_t b) {
  return static_cast<Int>((a + b - 1) / b);
}

template <class Int>
MONOFAST_HOST_DEVICE constexpr Int round_up(Int a, int64_t b) {
  return static_cast<Int>(ceil_div(a, b) * b);
}

struct Context {
  int threads = 1;          // CPU: torch.get_num_threads()
  int device = 0;           // CUDA: the tensors' device index
  uintptr_t stream = 0;     // CUDA: torch's current stream on that device
  bool allow_tf32 = false;  // CUDA: the user allowed TF32 matrix products
  // Uninitialised device memory from torch's allocator, valid for the work of this call.
  std::function<void*(size_t bytes)> allocate;
};

// Each module defines this for the jobs that it binds, and programs/ overloads it for sequences of
// jobs. It runs without the GIL and may throw.
template <class Job>
void run(const Context& context, const Job& job);

}  // namespace monofast
