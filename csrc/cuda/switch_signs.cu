// The matrix of a SwitchMLP's first layer, and its gradients.
#include <stdexcept>

#include "cuda/runtime.h"
#include "cuda/warp.h"
#include "jobs/activation.h"
#include "jobs/half.h"
#include "jobs/switch_signs.h"

namespace monofast::cuda {
namespace {

constexpr int kWarps = 4;

// Both jobs multiply a matrix, the weight or its upstream gradient, by the same factors.
struct Scaling {
  SignedWeight layer;
  const void* values;
  void* result;          // or null
  void* grad_log_scale;  // or null
};

// One warp per column.
__global__ void __launch_bounds__(kWarps* kWarp)
    signed_weight_kernel(const __grid_constant__ Scaling job) {
  const SignedWeight& layer = job.layer;
  const int column = blockIdx.x * kWarps + warp_index();
  if (column >= layer.in) return;
  const int sign = layer.signs[column];
  const float rate = layer.rate, offset = layer.offset;
  const float logit = read_element<float>(layer.log_scale, layer.dtype, column) * rate + offset;
  const Activated<float> gate = activate<Family::kSigmoid>(Activation<float>{}, logit);
  const float factor =
      gate.value * static_cast<float>(sign ? layer.constrained_scale : layer.free_scale);

  float sum = 0;
  for (int row = lane_index(); row < layer.out; row += kWarp) {
    const int64_t at = int64_t{row} * layer.in + column;
    const float weight = read_element<float>(layer.weight, layer.dtype, at);
    const float scaled =
        read_element<float>(job.values, layer.dtype, at) * (weight * sign < 0 ? -factor : factor);
    if (job.result) write_element(job.result, layer.dtype, at, scaled);
    sum += scaled * weight;
  }
  sum = warp_sum(sum);
  if (job.grad_log_scale && lane_index() == 0) {
    write_element(job.grad_log_scale, layer.dtype, column, sum * gate.mirror_value * rate);
  }
}

void scale(const Context& context, const Scaling& job) {
  if (job.layer.dtype == DType::kFloat64) {
    throw std::invalid_argument("the CUDA kernels do not take a float64 SwitchMLP");
  }
  launch(context, signed_weight_kernel, {ceil_div(job.layer.in, kWarps), kWarps * kWarp}, job);
}

}  // namespace
}  // namespace monofast::cuda

template <>
void monofast::run(const Context& context, const SignedWeightForward& job) {
  cuda::scale(context, {job.layer, job.layer.weight, job.matrix, nullptr});
}

template <>
void monofast::run(const Context& context, const SignedWeightBackward& job) {
  cuda::scale(context, {job.layer, job.upstream, job.grad_weight, job.grad_log_scale});
}
