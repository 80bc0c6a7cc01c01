#include "cuda/matrix.h"

namespace monofast::cuda {
namespace {

// One block of threads per packed block.
template <class A>
__global__ void __launch_bounds__(kBlockSize) pack_kernel(const __grid_constant__ Packing packing) {
  using T = typename A::T;
  const int index = blockIdx.x * kBlockSize + thread_index();
  const int bias_block = static_cast<int>(blockIdx.x) - packing.weights.blocks();
  const int sign_block = bias_block - packing.biases.blocks();
  if (bias_block < 0) {
    const T* weight = packing.weights.find<T>(blockIdx.x, A::weight_cell(thread_index()));
    reinterpret_cast<T*>(packing.packed.weights)[index] = weight ? A::operand(*weight) : T{0};
  } else if (sign_block < 0) {
    const T* bias = packing.biases.find<T>(bias_block, Float32::weight_cell(thread_index()));
    reinterpret_cast<float*>(packing.packed.biases)[bias_block * kBlockSize + thread_index()] =
        bias ? A::widen(*bias) : 0;
  } else {
    const Cell cell = A::outer_cell(thread_index() / 8, thread_index() % 8);
    const T* value = packing.signed_matrix.find<T>(sign_block, cell);
    const uint32_t bits = __ballot_sync(kAllLanes, value && A::widen(*value) < 0);
    if (lane_index() == 0) packing.signs[sign_block * kSignWords + warp_index()] = bits;
  }
  for (int c = 0; c < packing.cleared_count; ++c) {
    for (int i = index; i < packing.cleared[c].size; i += gridDim.x * kBlockSize) {
      static_cast<T*>(packing.cleared[c].data)[i] = T{0};
    }
  }
}

}  // namespace

void pack(const Context& context, DType dtype, Packing& packing, Scratch scratch) {
  const int per_block =
      dtype == DType::kFloat32 ? kVectorsPerBlock<float> : kVectorsPerBlock<uint16_t>;
  scratch.reserve(packing.packed.weights, packing.weights.blocks() * per_block);
  scratch.reserve(packing.packed.biases, packing.biases.blocks() * kVectorsPerBlock<float>);
  scratch.reserve(packing.signs, packing.signed_matrix.blocks() * kSignWords);
  scratch.allocate(context);

  const int blocks =
      packing.weights.blocks() + packing.biases.blocks() + packing.signed_matrix.blocks();
  with_arithmetic(dtype, context.allow_tf32, [&](auto arithmetic) {
    launch(context, pack_kernel<decltype(arithmetic)>, {blocks, kBlockSize}, packing);
  });
}

}  // namespace monofast::cuda
