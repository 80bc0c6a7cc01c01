// One use of each thing that the kernels need from a toolchain. It is built, and never run.
#include <Python.h>

#include <optional>

#if !defined(__GNUC__)
#error "the kernels need the vector extensions of GCC or Clang"
#endif

typedef float Floats __attribute__((vector_size(16)));
typedef int Ints __attribute__((vector_size(16)));

std::optional<int> requirements(const Floats* values, int count) {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx512bf16")) return std::nullopt;
#endif
  int total = 0;
#pragma omp parallel for reduction(+ : total)
  for (int i = 0; i < count; ++i) {
    const Floats positive = values[i] > 0 ? values[i] : Floats{};
    total += __builtin_convertvector(positive, Ints)[0];
  }
  return total;
}
