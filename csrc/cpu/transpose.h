// Transposes a square of one vector a side in registers.
#pragma once

#include "cpu/simd.h"

namespace monofast::MONOFAST_ISA {

// Interleaves the lower, or the upper, halves of two vectors.
template <bool Upper, class T, int... I>
MONOFAST_INLINE Vec<T> interleave(Vec<T> a, Vec<T> b, std::integer_sequence<int, I...>) {
  constexpr int kHalf = Upper ? kLanes<T> / 2 : 0;
  return Vec<T>{(I % 2 ? b : a)[kHalf + I / 2]...};
}

template <class T>
MONOFAST_INLINE void transpose_square(const T* from, int64_t from_stride, T* to,
                                      int64_t to_stride) {
  constexpr int n = kLanes<T>;
  constexpr auto lanes = std::make_integer_sequence<int, n>{};
  Vec<T> rows[n], next[n];
  unrolled<n>([&](auto i) { rows[i] = load(from + i * from_stride); });
  unrolled<__builtin_ctz(n)>([&](auto) __attribute__((always_inline)) {
    unrolled<n / 2>([&](auto i) __attribute__((always_inline)) {
      next[2 * i] = interleave<false, T>(rows[i], rows[i + n / 2], lanes);
      next[2 * i + 1] = interleave<true, T>(rows[i], rows[i + n / 2], lanes);
    });
    unrolled<n>([&](auto i) { rows[i] = next[i]; });
  });
  unrolled<n>([&](auto i) { store(to + i * to_stride, rows[i]); });
}

}  // namespace monofast::MONOFAST_ISA
