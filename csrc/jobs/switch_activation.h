// The non-decreasing activations of the sign switch, for scalars on any device and for vectors.
#pragma once

#include <cmath>
#include <type_traits>

#include "jobs/context.h"

namespace monofast {

// monofast/ops/switch_activation.py has the same list.
enum class Family {
  kRelu,
  kLeaky,     // z > 0 ? z : leak * z; a leak of 1 is the identity
  kElu,       // z > 0 ? scale * z : leak * expm1(rate * z); also CELU and SELU
  kSoftplus,  // log1p(exp(rate * z)) / rate
  kTanh,
  kSigmoid,
};

// Whether the slope depends only on z > 0, so that one bit can stand for it.
MONOFAST_HOST_DEVICE constexpr bool is_piecewise_linear(Family family) {
  return family == Family::kRelu || family == Family::kLeaky;
}

template <class T>
struct Activation {
  Family family;
  T scale, leak, rate;

  template <class U>
  MONOFAST_HOST_DEVICE Activation<U> as() const {
    return {family, static_cast<U>(scale), static_cast<U>(leak), static_cast<U>(rate)};
  }
};

// The activation and its derivative at z and at -z, which share one exponential.
template <class V>
struct Activated {
  V value, slope, mirror_value, mirror_slope;
};

// What `activate` needs of its number type. It calls exp and expm1 on (-inf, 0] and log1p on
// [0, 1], and all must pass a NaN on.
struct ScalarMath {
  MONOFAST_HOST_DEVICE static float abs(float z) { return fabsf(z); }
  MONOFAST_HOST_DEVICE static float exp(float z) { return expf(z); }
  MONOFAST_HOST_DEVICE static float expm1(float z) { return expm1f(z); }
  MONOFAST_HOST_DEVICE static float log1p(float z) { return log1pf(z); }
  MONOFAST_HOST_DEVICE static double abs(double z) { return fabs(z); }
  MONOFAST_HOST_DEVICE static double exp(double z) { return ::exp(z); }
  MONOFAST_HOST_DEVICE static double expm1(double z) { return ::expm1(z); }
  MONOFAST_HOST_DEVICE static double log1p(double z) { return ::log1p(z); }
};

// V is T or a vector of T. Inlining drops whichever results the caller ignores. A NaN gives NaN
// values, and slopes at a kink are PyTorch's.
template <Family F, class Math = ScalarMath, class T, class V>
MONOFAST_HOST_DEVICE inline __attribute__((always_inline)) Activated<V> activate(
    const Activation<T>& f, V z) {
  const V zero{}, one = zero + T(1);
  const auto up = z > zero, down = z < zero;
  [[maybe_unused]] const V size = Math::abs(z);
  if constexpr (F == Family::kRelu) {
    return {down ? zero : z, up ? one : zero, up ? zero : -z, down ? one : zero};
  } else if constexpr (F == Family::kLeaky) {
    const V leak = one * f.leak, slope = up ? one : leak, mirror_slope = down ? one : leak;
    return {z * slope, slope, -z * mirror_slope, mirror_slope};
  } else if constexpr (F == Family::kElu) {
    const V high = size * f.scale, high_slope = one * f.scale;
    const V low = Math::expm1(size * -f.rate) * f.leak;
    const V low_slope = Math::exp(size * -f.rate) * (f.leak * f.rate);
    return {up ? high : low, up ? high_slope : low_slope, down ? high : low,
            down ? high_slope : low_slope};
  } else if constexpr (F == Family::kTanh) {
    const V decay = Math::exp(size * T(-2)), drop = Math::expm1(size * T(-2));
    const V inverse = one / (one + decay), low = drop * inverse;
    const V value = up ? -low : low, slope = decay * inverse * inverse * T(4);
    return {value, slope, -value, slope};
  } else {
    const V decay = Math::exp(F == Family::kSoftplus ? size * -f.rate : -size);
    const V high = one / (one + decay), low = decay * high;
    const V sigmoid = up ? high : low, mirror_sigmoid = up ? low : high;
    if constexpr (F == Family::kSigmoid) {
      return {sigmoid, high * low, mirror_sigmoid, high * low};
    } else {
      const V bend = Math::log1p(decay) * (T(1) / f.rate);
      return {up ? size + bend : bend, sigmoid, down ? size + bend : bend, mirror_sigmoid};
    }
  }
}

template <Family F>
using KnownFamily = std::integral_constant<Family, F>;

// Calls body(known), whose type has `family` as its constant `value`.
template <class Body>
MONOFAST_HOST_DEVICE inline __attribute__((always_inline)) auto with_family(Family family,
                                                                            Body body) {
  switch (family) {
    case Family::kRelu:
      return body(KnownFamily<Family::kRelu>{});
    case Family::kLeaky:
      return body(KnownFamily<Family::kLeaky>{});
    case Family::kElu:
      return body(KnownFamily<Family::kElu>{});
    case Family::kSoftplus:
      return body(KnownFamily<Family::kSoftplus>{});
    case Family::kTanh:
      return body(KnownFamily<Family::kTanh>{});
    default:
      return body(KnownFamily<Family::kSigmoid>{});
  }
}

// `activate` for a family that is known only at run time.
template <class T>
MONOFAST_HOST_DEVICE inline Activated<T> activate(const Activation<T>& f, T z) {
  return with_family(f.family, [&](auto known) { return activate<decltype(known)::value>(f, z); });
}

}  // namespace monofast
