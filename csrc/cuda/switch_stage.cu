// The element-wise stages of a sign-switch layer whose products run on torch's GEMM.
#include "cuda/runtime.h"
#include "cuda/warp.h"
#include "jobs/switch.h"

namespace monofast::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRun = 4;  // the elements that a thread moves at once, where alignment allows

template <class T>
struct alignas(kRun * sizeof(T)) Run {
  T values[kRun];
};

template <class Acc>
__global__ void __launch_bounds__(kThreads)
    stage_elements_kernel(const __grid_constant__ SwitchStage job) {
  const int64_t i = grid_thread_index();
  if (i < job.rows * job.cols) job.run_element<Acc>(i / job.cols, i % job.cols);
}

// Each thread runs the stage on a one-row copy of its elements, which lives in registers.
template <DType kDType>
__global__ void __launch_bounds__(kThreads)
    stage_runs_kernel(const __grid_constant__ SwitchStage job) {
  using T = std::conditional_t<kDType == DType::kFloat32, float, uint16_t>;
  const int64_t at = grid_thread_index(), per_row = job.cols / kRun;
  if (at >= job.rows * per_row) return;
  const int64_t first = at + at / per_row * per_row, second = first + per_row;

  Run<T> single{}, pair[2]{}, result[2]{};
  if (job.single) single = static_cast<const Run<T>*>(job.single)[at];
  if (job.pair) {
    pair[0] = static_cast<const Run<T>*>(job.pair)[first];
    pair[1] = static_cast<const Run<T>*>(job.pair)[second];
  }
  const SwitchStage copy{job.stage, kDType, job.activation, 1, kRun, &single, pair, result};
#pragma unroll
  for (int i = 0; i < kRun; ++i) copy.run_element<float>(0, i);
  static_cast<Run<T>*>(job.result)[job.gives_pair() ? first : at] = result[0];
  if (job.gives_pair()) static_cast<Run<T>*>(job.result)[second] = result[1];
}

bool moves_in_runs(const SwitchStage& job) {
  const auto address = [](const void* array) { return reinterpret_cast<uintptr_t>(array); };
  const uintptr_t addresses = address(job.single) | address(job.pair) | address(job.result);
  return job.dtype != DType::kFloat64 && job.cols % kRun == 0 &&
         addresses % sizeof(Run<float>) == 0;
}

void run_stage(const Context& context, const SwitchStage& job) {
  const int64_t elements = job.rows * job.cols;
  if (moves_in_runs(job)) {
    const auto kernel = job.dtype == DType::kFloat32    ? stage_runs_kernel<DType::kFloat32>
                        : job.dtype == DType::kBFloat16 ? stage_runs_kernel<DType::kBFloat16>
                                                        : stage_runs_kernel<DType::kFloat16>;
    launch(context, kernel, {ceil_div(elements / kRun, kThreads), kThreads}, job);
  } else {
    const auto kernel =
        job.dtype == DType::kFloat64 ? stage_elements_kernel<double> : stage_elements_kernel<float>;
    launch(context, kernel, {ceil_div(elements, kThreads), kThreads}, job);
  }
}

}  // namespace
}  // namespace monofast::cuda

template <>
void monofast::run(const Context& context, const SwitchStage& job) {
  cuda::run_stage(context, job);
}
