// The activations on vectors.
#pragma once

#include <limits>

#include "cpu/simd.h"
#include "jobs/activation.h"

namespace monofast::MONOFAST_ISA {

// ScalarMath for Vec<T>, on the same domains and good to a few units in the last place.
template <class T>
struct VectorMath {
  using V = Vec<T>;

  static MONOFAST_INLINE V abs(V z) {
    return (V)((Flags<T>)z & std::numeric_limits<LaneInt<T>>::max());
  }

  static MONOFAST_INLINE V exp(V z) {
    const auto [power, rest] = reduce(z);
    return power * rest + power;
  }

  static MONOFAST_INLINE V expm1(V z) {
    const auto [power, rest] = reduce(z);
    return power * rest + (power - 1);
  }

  // log1p(z) = 2 atanh(s) with s = z / (z + 2). Its series converges quickly, since s <= 1/3.
  static MONOFAST_INLINE V log1p(V z) {
    constexpr int kTerms = kSingle ? 7 : 16;
    const V s = z / (z + 2), square = s * s;
    V sum = V{} + T(2) / (2 * kTerms - 1);
    unrolled<kTerms - 1>([&](auto i) { sum = sum * square + T(2) / (2 * (kTerms - i) - 3); });
    return s * sum;
  }

 private:
  static constexpr bool kSingle = sizeof(T) == 4;

  static constexpr double inverse_factorial(int n) { return n ? inverse_factorial(n - 1) / n : 1; }

  // exp(z) = power * (1 + rest), where power is 2^n, or 0 below the normal range.
  struct Reduced {
    V power, rest;
  };

  static MONOFAST_INLINE Reduced reduce(V z) {
    constexpr int kFraction = std::numeric_limits<T>::digits - 1, kDegree = kSingle ? 7 : 13;
    // Adding this rounds to an integer n, and leaves the exponent field of 2^n in the low bits.
    constexpr T kRounder = (int64_t{3} << (kFraction - 1)) + (kSingle ? 127 : 1023);
    // ln 2 in two parts, the first so short that its product with n is exact.
    constexpr T kLn2High = 0.693145751953125, kLn2Low = 1.42860682030941723212e-6;
    const V lowest = V{} + T(kSingle ? -88 : -709);
    z = z < lowest ? lowest : z;
    const V rounded = z * T(1.4426950408889634) + kRounder, n = rounded - kRounder;
    const V r = z - n * kLn2High - n * kLn2Low;
    V series = V{} + T(inverse_factorial(kDegree));
    unrolled<kDegree - 2>([&](auto i) {
      constexpr T coefficient = inverse_factorial(kDegree - 1 - decltype(i)::value);
      series = series * r + coefficient;
    });
    using Bits = Vec<std::make_unsigned_t<LaneInt<T>>>;
    return {(V)((Bits)rounded << kFraction), series * (r * r) + r};
  }
};

// Calls body(f), where f(z) is the Activated<Vec<T>> of a family that is fixed at compile time.
template <class T, class Body>
MONOFAST_INLINE void with_activation(const Activation<T> activation, Body&& body) {
  with_family(activation.family, [&](auto known) __attribute__((always_inline)) {
    body([activation](Vec<T> z) __attribute__((always_inline)) {
      return activate<decltype(known)::value, VectorMath<T>>(activation, z);
    });
  });
}

}  // namespace monofast::MONOFAST_ISA
