// Chooses, at run time, which compiled copy of the kernels runs a job.
#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "jobs/context.h"

namespace monofast {

#define MONOFAST_DECLARE_KERNELS(isa)               \
  namespace isa {                                   \
  template <class Job>                              \
  void run(const Context& context, const Job& job); \
  }
MONOFAST_DECLARE_KERNELS(baseline)
MONOFAST_DECLARE_KERNELS(avx2)
MONOFAST_DECLARE_KERNELS(avx512)

// The instruction sets that this processor runs, narrowest first.
inline std::vector<std::string> instruction_sets() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  std::vector<std::string> sets{"sse2"};
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2")) {
    sets.push_back("avx2");
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw")) {
      sets.push_back("avx512");
    }
  }
  return sets;
#elif defined(__aarch64__)
  return {"neon"};
#else
  return {"portable"};
#endif
}

// Whether the processor multiplies bfloat16 itself, which PyTorch uses and these kernels do not.
inline bool multiplies_bfloat16() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

// An index into instruction_sets().
inline std::atomic<size_t> chosen_set{instruction_sets().size() - 1};

template <class Job>
void run(const Context& context, const Job& job) {
#if defined(__x86_64__)
  const size_t set = chosen_set;
  if (set == 2) return avx512::run(context, job);
  if (set == 1) return avx2::run(context, job);
#endif
  baseline::run(context, job);
}

}  // namespace monofast
