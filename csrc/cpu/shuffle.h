// Partial vectors, transposes and sums across lanes.
#pragma once

#include "cpu/simd.h"

namespace monofast::MONOFAST_ISA {

// The first `count` lanes, 1 to all of them, from memory that may end there. The rest are zero.
template <class T>
MONOFAST_INLINE Vec<T> load_first(const T* from, int count) {
#if defined(__AVX512F__)
  if constexpr (kVectorBytes == 64) {
    return (Vec<T>)_mm512_maskz_loadu_epi32((1 << count * sizeof(T) / 4) - 1, from);
  }
#elif defined(__AVX2__)
  if constexpr (kVectorBytes == 32) {
    const auto wanted = (__m256i)flags_of<T>((1 << count) - 1, 0);
    return (Vec<T>)_mm256_maskload_ps(reinterpret_cast<const float*>(from), wanted);
  }
#endif
  Vec<T> value;
  unrolled<kLanes<T>>([&](auto i) { value[int{i}] = i < count ? from[i] : 0; });
  return value;
}

// AVX2's masked store is slower than this loop on AMD's processors.
template <class T>
MONOFAST_INLINE void store_first(T* to, Vec<T> value, int count) {
#if defined(__AVX512F__)
  if constexpr (kVectorBytes == 64) {
    return _mm512_mask_storeu_epi32(to, (1 << count * sizeof(T) / 4) - 1, (__m512i)value);
  }
#endif
  unrolled<kLanes<T>>([&](auto i) {
    if (i < count) to[i] = value[int{i}];
  });
}

// The lanes in 16 bytes. Shuffles are cheap within such a segment, or of whole ones.
template <class T>
constexpr int kSegment = 16 / sizeof(T);

// Where lane j of `mix` comes from, counting the lanes of a and then those of b.
template <class T>
constexpr int mix_index(int run, bool high, int j) {
  if (run == 1)
    return j - j % kSegment<T> + (high * kSegment<T> + j % kSegment<T>) / 2 + j % 2 * kLanes<T>;
  return (j & ~run) + high * run + (j & run ? kLanes<T> : 0);
}

template <class T, int Run, bool High, int... J>
MONOFAST_INLINE Vec<T> mix(Vec<T> a, Vec<T> b, std::integer_sequence<int, J...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, mix_index<T>(Run, High, J)...);
#else
  return __builtin_shuffle(a, b, Flags<T>{mix_index<T>(Run, High, J)...});
#endif
}

// Alternate runs of a and b. Single lanes come from the low or the high half of each segment;
// runs of whole segments are the even or the odd ones.
template <class T, int Run, bool High>
MONOFAST_INLINE Vec<T> mix(Vec<T> a, Vec<T> b) {
  return mix<T, Run, High>(a, b, std::make_integer_sequence<int, kLanes<T>>{});
}

// Transposes each square of side N in N vectors.
template <class T, int N = kLanes<T>>
MONOFAST_INLINE void transpose_squares(Vec<T>* v) {
  if constexpr (N > kSegment<T>) {
    transpose_squares<T, N / 2>(v);
    transpose_squares<T, N / 2>(v + N / 2);
    unrolled<N / 2>([&](auto i) {
      const Vec<T> a = v[i], b = v[i + N / 2];
      v[i] = mix<T, N / 2, false>(a, b), v[i + N / 2] = mix<T, N / 2, true>(a, b);
    });
  } else if constexpr (N == 2) {
    const Vec<T> a = v[0], b = v[1];
    v[0] = mix<T, 1, false>(a, b), v[1] = mix<T, 1, true>(a, b);
  } else {
    const Vec<T> a = mix<T, 1, false>(v[0], v[2]), b = mix<T, 1, false>(v[1], v[3]);
    const Vec<T> c = mix<T, 1, true>(v[0], v[2]), d = mix<T, 1, true>(v[1], v[3]);
    v[0] = mix<T, 1, false>(a, b), v[1] = mix<T, 1, true>(a, b);
    v[2] = mix<T, 1, false>(c, d), v[3] = mix<T, 1, true>(c, d);
  }
}

// Writes the transpose of the square whose rows are row(0), row(1), ...
template <class T, class Row>
MONOFAST_INLINE void store_transposed(T* to, int64_t stride, Row&& row) {
  Vec<T> v[kLanes<T>];
  unrolled<kLanes<T>>([&](auto i) __attribute__((always_inline)) { v[i] = row(i); });
  transpose_squares<T>(v);
  unrolled<kLanes<T>>([&](auto i) __attribute__((always_inline)) { store(to + i * stride, v[i]); });
}

template <class T>
MONOFAST_INLINE void transpose_square(const T* from, int64_t from_stride, T* to,
                                      int64_t to_stride) {
  store_transposed(to, to_stride, [=](int i) { return load(from + i * from_stride); });
}

// Adds the lanes pairwise, with one vector operation for each level of the tree.
template <class T>
MONOFAST_INLINE T sum_of_lanes(Vec<T> v) {
  T lanes[kLanes<T>];
  store(lanes, v);
  unrolled<__builtin_ctz(kLanes<T>)>([&](auto level) __attribute__((always_inline)) {
    constexpr int half = kLanes<T> >> (level + 1);
    unrolled<half>([&](auto i) { lanes[i] += lanes[i + half]; });
  });
  return lanes[0];
}

template <class T, int Run>
MONOFAST_INLINE Vec<T> fold(Vec<T> a, Vec<T> b) {
  return mix<T, Run, false>(a, b) + mix<T, Run, true>(a, b);
}

// Lane j is the sum of the lanes of vector j. `next(v)` supplies kSegment vectors at a time, so
// that few are in registers at once.
template <class T, int N = kLanes<T>, class Next>
MONOFAST_INLINE Vec<T> lane_sums(Next&& next) {
  if constexpr (N > kSegment<T>) {
    const Vec<T> first = lane_sums<T, N / 2>(next);
    return fold<T, N / 2>(first, lane_sums<T, N / 2>(next));
  } else {
    Vec<T> v[N];
    next(v);
    if constexpr (N == 2) {
      return fold<T, 1>(v[0], v[1]);
    } else {
      return fold<T, 1>(fold<T, 1>(v[0], v[2]), fold<T, 1>(v[1], v[3]));
    }
  }
}

}  // namespace monofast::MONOFAST_ISA
