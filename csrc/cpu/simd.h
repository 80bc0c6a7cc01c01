// Vectors on the GCC/Clang extensions. Each kernel file is compiled once per instruction set,
// into the namespace that MONOFAST_ISA names; this is the only file that knows which set it is.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define MONOFAST_INLINE inline __attribute__((always_inline))

namespace monofast::MONOFAST_ISA {

// MONOFAST_VECTOR_BYTES lets a machine test the tile shapes of a wider one.
#if defined(MONOFAST_VECTOR_BYTES)
constexpr int kVectorBytes = MONOFAST_VECTOR_BYTES, kRegisters = 32;
#elif defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kVectorBytes)));
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
};

template <class T>
using Vec = typename VectorOf<T>::Type;
template <class T>
using LaneInt = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
// What comparing two Vec<T> gives: all ones in the lanes where it holds.
template <class T>
using Flags = Vec<LaneInt<T>>;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T>
MONOFAST_INLINE Vec<T> load(const T* from) {
  return *reinterpret_cast<const typename VectorOf<T>::Unaligned*>(from);
}

template <class T>
MONOFAST_INLINE void store(T* to, Vec<T> value) {
  *reinterpret_cast<typename VectorOf<T>::Unaligned*>(to) = value;
}

// Calls body(0), ..., body(N - 1) with compile-time indices, so that arrays stay in registers.
template <class Body, int... I>
MONOFAST_INLINE void unrolled(Body&& body, std::integer_sequence<int, I...>) {
  (body(std::integral_constant<int, I>{}), ...);
}
template <int N, class Body>
MONOFAST_INLINE void unrolled(Body&& body) {
  unrolled(body, std::make_integer_sequence<int, N>{});
}

// Calls body(n) with n, from 1 to Most, as a compile-time constant.
template <int Most, class Body>
MONOFAST_INLINE void with_constant(int n, Body&& body) {
  if (n == Most) {
    body(std::integral_constant<int, Most>{});
  } else if constexpr (Most > 1) {
    with_constant<Most - 1>(n, body);
  }
}

// Lane i holds 1 << i.
template <class T, int... I>
constexpr Flags<T> lane_bits(std::integer_sequence<int, I...>) {
  return Flags<T>{(LaneInt<T>{1} << I)...};
}
template <class T>
constexpr Flags<T> kLaneBits = lane_bits<T>(std::make_integer_sequence<int, kLanes<T>>{});

// The lanes' flags from bit `first` on. Calls that read the same 32 bits share their broadcast.
template <class T>
MONOFAST_INLINE Flags<T> flags_of(uint64_t bits, int first) {
  const Flags<T> wanted = kLaneBits<T> << (first % 32);
  return (wanted & static_cast<LaneInt<T>>(bits >> (first / 32 * 32))) == wanted;
}

// Selects with bitwise operations, which take a single instruction if one side is a constant zero.
template <class T>
MONOFAST_INLINE Vec<T> where(Flags<T> flags, Vec<T> yes, Vec<T> no) {
  return (Vec<T>)((flags & (Flags<T>)yes) | (~flags & (Flags<T>)no));
}

// Packs the flags into one bit per lane, which the vector extensions cannot express.
template <class T>
MONOFAST_INLINE uint64_t bits_of(Flags<T> flags) {
  [[maybe_unused]] constexpr bool single = sizeof(T) == 4;
#if defined(MONOFAST_VECTOR_BYTES) || !(defined(__x86_64__) || defined(__aarch64__))
  uint64_t bits = 0;
  for (int i = 0; i < kLanes<T>; ++i) bits |= flags[i] & kLaneBits<T>[i];
  return bits;
#elif defined(__AVX512F__)
  return single ? _mm512_movepi32_mask((__m512i)flags) : _mm512_movepi64_mask((__m512i)flags);
#elif defined(__AVX2__)
  return single ? _mm256_movemask_ps((__m256)flags) : _mm256_movemask_pd((__m256d)flags);
#elif defined(__x86_64__)
  return single ? _mm_movemask_ps((__m128)flags) : _mm_movemask_pd((__m128d)flags);
#else
  const Flags<T> bits = flags & kLaneBits<T>;
  return single ? vaddvq_u32((uint32x4_t)bits) : vaddvq_u64((uint64x2_t)bits);
#endif
}

// AVX-512 comparisons already give one bit per lane, but GCC does not exploit that in the portable
// code below.
#if defined(__AVX512F__) && !defined(MONOFAST_VECTOR_BYTES)
template <class T>
MONOFAST_INLINE uint64_t positive_or_nan(Vec<T> v) {
  if constexpr (sizeof(T) == 4)
    return _mm512_cmp_ps_mask(v, Vec<T>{}, _CMP_NLE_UQ);
  else
    return _mm512_cmp_pd_mask(v, Vec<T>{}, _CMP_NLE_UQ);
}

template <class T>
MONOFAST_INLINE Vec<T> where_set(uint64_t bits, int first, Vec<T> yes, Vec<T> no) {
  if constexpr (sizeof(T) == 4)
    return _mm512_mask_mov_ps(no, bits >> first, yes);
  else
    return _mm512_mask_mov_pd(no, bits >> first, yes);
}

template <class T>
MONOFAST_INLINE Vec<T> where_positive_or_nan(Vec<T> v, Vec<T> no) {
  return where_set<T>(positive_or_nan<T>(v), 0, v, no);
}
#else
// One bit per lane.
template <class T>
MONOFAST_INLINE uint64_t positive_or_nan(Vec<T> v) {
  return bits_of<T>(v <= 0) ^ ((uint64_t{1} << kLanes<T>)-1);
}

// `yes` in the lanes whose bits, from bit `first` on, are set.
template <class T>
MONOFAST_INLINE Vec<T> where_set(uint64_t bits, int first, Vec<T> yes, Vec<T> no) {
  return where<T>(flags_of<T>(bits, first), yes, no);
}

template <class T>
MONOFAST_INLINE Vec<T> where_positive_or_nan(Vec<T> v, Vec<T> no) {
  return where<T>(v <= 0, no, v);
}
#endif

}  // namespace monofast::MONOFAST_ISA
