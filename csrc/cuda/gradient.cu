#include "cuda/gradient.h"

namespace monofast::cuda {
namespace {

constexpr int kVectors = kVectorsPerBlock<float>;
constexpr int kSlices = 8;  // threads that split the sum of one vector among them
constexpr int kThreads = kVectors * kSlices;

// One block of threads per block of results.
template <class A>
__global__ void __launch_bounds__(kThreads)
    finish_gradients_kernel(const __grid_constant__ Gradients gradients) {
  const GradientSums& partial = gradients.partial;
  const float4* column = partial.sums + blockIdx.x * kVectors + thread_index() % kVectors;
  float4 sum = make_float4(0, 0, 0, 0);
#pragma unroll 8
  for (int owner = thread_index() / kVectors; owner < gradients.owners; owner += kSlices) {
    const float4 term = __ldg(partial.used + owner)
                            ? __ldg(column + int64_t{owner} * partial.blocks * kVectors)
                            : make_float4(0, 0, 0, 0);
    sum.x += term.x, sum.y += term.y, sum.z += term.z, sum.w += term.w;
  }
  reinterpret_cast<float4*>(ptx::shared_memory())[thread_index()] = sum;
  __syncthreads();

  const int i = thread_index();
  if (i >= kBlockSize) return;
  const float* slices = reinterpret_cast<const float*>(ptx::shared_memory());
  float total = 0;
#pragma unroll
  for (int slice = 0; slice < kSlices; ++slice) total += slices[slice * kBlockSize + i];
  const Cell cell = A::outer_cell(i / 4 % kWarp, i / (4 * kWarp) * 4 + i % 4);
  if (auto* result = gradients.results.find<typename A::T>(blockIdx.x, cell)) {
    *result = A::narrow(total);
  }
}

}  // namespace

void finish_gradients(const Context& context, DType dtype, const Gradients& gradients) {
  with_arithmetic(dtype, context.allow_tf32, [&](auto arithmetic) {
    launch(context, finish_gradients_kernel<decltype(arithmetic)>,
           {gradients.results.blocks(), kThreads, kThreads * sizeof(float4)}, gradients);
  });
}

}  // namespace monofast::cuda
