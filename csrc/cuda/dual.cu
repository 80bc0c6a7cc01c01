// The Lagrangian term, its accumulator and the dual step. Each runs as one block on the device, so
// that the host never has to synchronise.
#include "cuda/runtime.h"
#include "cuda/warp.h"
#include "jobs/dual.h"

namespace monofast::cuda {
namespace {

constexpr int kThreads = 256;

struct BlockTeam {
  MONOFAST_DEVICE bool first() const { return thread_index() == 0; }

  template <class Body>
  MONOFAST_DEVICE void each(int count, Body&& body) const {
#pragma unroll 1
    for (int i = thread_index(); i < count; i += kThreads) body(i);
    __syncthreads();
  }

  template <class Body>
  MONOFAST_DEVICE double sum(int64_t count, Body&& body) const {
    double total = 0;
#pragma unroll 1
    for (int64_t i = thread_index(); i < count; i += kThreads) total += body(i);
    return block_sum(total, reinterpret_cast<double*>(ptx::shared_memory()));
  }
};

template <class T, class Job>
__global__ void __launch_bounds__(kThreads) team_kernel(const __grid_constant__ Job job) {
  perform<T>(job, BlockTeam{});
}

template <class Job>
void perform_in_one_block(const Context& context, const Job& job) {
  const auto kernel =
      job.acc == DType::kFloat64 ? team_kernel<double, Job> : team_kernel<float, Job>;
  launch(context, kernel, {1, kThreads, kThreads / kWarp * sizeof(double)}, job);
}

}  // namespace
}  // namespace monofast::cuda

template <>
void monofast::run(const Context& context, const LagrangianTerm& job) {
  cuda::perform_in_one_block(context, job);
}

template <>
void monofast::run(const Context& context, const RecordPass& job) {
  cuda::perform_in_one_block(context, job);
}

template <>
void monofast::run(const Context& context, const DualStep& job) {
  cuda::perform_in_one_block(context, job);
}
