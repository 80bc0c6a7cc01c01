// A kernel that reverses an array through shared memory, with one bug of the caller's choice.
#include <string_view>
#include <vector>

#include "cuda/runtime.h"
#include "cuda/warp.h"

using namespace monofast::cuda;

namespace {

constexpr int kThreads = 256;

struct Reverse {
  float* values;
  std::string_view bug;
};

__global__ void reverse_kernel(Reverse job) {
  float* shared = reinterpret_cast<float*>(ptx::shared_memory());
  const int i = thread_index();
  shared[i + (job.bug == "shared index")] = job.values[i + (job.bug == "global index")];
  if (job.bug != "missing barrier" && (job.bug != "divergent barrier" || i < kWarp))
    __syncthreads();
  if (job.bug != "divergent shuffle" || i % 2) warp_sum(i);
  uint32_t words[4];
  ptx::load_matrices(words, shared + lane_index() % 8 * (job.bug == "bank conflict" ? 32 : 4) +
                                (job.bug == "misaligned ldmatrix"));
  const float2 pair = *reinterpret_cast<float2*>(shared + (kThreads - 1 - i) / 2 * 2 +
                                                 (job.bug == "misaligned vector" && i == 7));
  job.values[i] = i % 2 ? pair.x : pair.y;
}

}  // namespace

// Returns whether the result is right, if the shim lets it get that far.
extern "C" bool planted_reverse(const char* bug) {
  std::vector<float> values(kThreads);
  for (int i = 0; i < kThreads; ++i) values[i] = i;
  monofast::Context context;
  context.device = -1;
  launch(context, reverse_kernel, {1, kThreads, kThreads * sizeof(float)}, {values.data(), bug});
  for (int i = 0; i < kThreads; ++i) {
    if (values[i] != kThreads - 1 - i) return false;
  }
  return true;
}
