// The activations that the kernels know, for scalars on any device and for vectors.
#pragma once

#include <cmath>
#include <type_traits>

#include "jobs/context.h"

namespace monofast {

// The table of activation families: the enumerator, the name by which Python asks for it, and
// whether it is piecewise linear. A new family needs a line here and its formula in `activate`;
// the compiler refuses one that has no formula.
#define MONOFAST_FAMILIES(FAMILY)      \
  FAMILY(kRelu, "relu", true)          \
  FAMILY(kLeaky, "leaky_relu", true)   \
  FAMILY(kElu, "elu", false)           \
  FAMILY(kSoftplus, "softplus", false) \
  FAMILY(kTanh, "tanh", false)         \
  FAMILY(kSigmoid, "sigmoid", false)

#define MONOFAST_ENUMERATOR(family, name, linear) family,
enum class Family { MONOFAST_FAMILIES(MONOFAST_ENUMERATOR) };

#define MONOFAST_NAME(family, name, linear) name,
inline constexpr const char* kFamilyNames[] = {MONOFAST_FAMILIES(MONOFAST_NAME)};

// Whether the derivative depends only on z > 0, so that one bit can stand for it.
MONOFAST_HOST_DEVICE constexpr bool is_piecewise_linear(Family asked) {
#define MONOFAST_IS_LINEAR(family, name, linear) || (linear && asked == Family::family)
  return false MONOFAST_FAMILIES(MONOFAST_IS_LINEAR);
}

template <class T>
struct Activation {
  Family family;
  T scale, negative_slope, rate;

  template <class U>
  MONOFAST_HOST_DEVICE Activation<U> as() const {
    return {family, static_cast<U>(scale), static_cast<U>(negative_slope), static_cast<U>(rate)};
  }
};

// The activation and its derivative at z and at -z, which share one exponential.
template <class V>
struct Activated {
  V value, derivative, mirror_value, mirror_derivative;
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
// values, and derivatives at a kink are PyTorch's.
template <Family F, class Math = ScalarMath, class T, class V>
MONOFAST_HOST_DEVICE inline __attribute__((always_inline)) Activated<V> activate(
    const Activation<T>& f, V z) {
  const V zero{}, one = zero + T(1);
  const auto up = z > zero, down = z < zero;
  [[maybe_unused]] const V size = Math::abs(z);
  if constexpr (F == Family::kRelu) {
    return {down ? zero : z, up ? one : zero, up ? zero : -z, down ? one : zero};
  } else if constexpr (F == Family::kLeaky) {  // a negative slope of 1 is the identity
    const V negative_slope = one * f.negative_slope, derivative = up ? one : negative_slope,
            mirror_derivative = down ? one : negative_slope;
    return {z * derivative, derivative, -z * mirror_derivative, mirror_derivative};
  } else if constexpr (F == Family::kElu) {  // z > 0 ? scale * z : negative_slope * expm1(rate * z)
    const V high = size * f.scale, high_derivative = one * f.scale;
    const V low = Math::expm1(size * -f.rate) * f.negative_slope;
    const V low_derivative = Math::exp(size * -f.rate) * (f.negative_slope * f.rate);
    return {up ? high : low, up ? high_derivative : low_derivative, down ? high : low,
            down ? high_derivative : low_derivative};
  } else if constexpr (F == Family::kTanh) {
    const V decay = Math::exp(size * T(-2)), drop = Math::expm1(size * T(-2));
    const V inverse = one / (one + decay), low = drop * inverse;
    const V value = up ? -low : low, derivative = decay * inverse * inverse * T(4);
    return {value, derivative, -value, derivative};
  } else if constexpr (F == Family::kSigmoid) {
    const V decay = Math::exp(-size), high = one / (one + decay), low = decay * high;
    return {up ? high : low, high * low, up ? low : high, high * low};
  } else if constexpr (F == Family::kSoftplus) {  // log1p(exp(rate * z)) / rate
    const V decay = Math::exp(size * -f.rate), high = one / (one + decay), low = decay * high;
    const V bend = Math::log1p(decay) * (T(1) / f.rate);
    return {up ? size + bend : bend, up ? high : low, down ? size + bend : bend, up ? low : high};
  } else {
    static_assert(sizeof(V) == 0, "this family of activations has no formula");
  }
}

template <Family F>
using KnownFamily = std::integral_constant<Family, F>;

// Calls body(known), whose type has `family` as its constant `value`.
template <class Body>
MONOFAST_HOST_DEVICE inline __attribute__((always_inline)) auto with_family(Family family,
                                                                            Body body) {
  switch (family) {
#define MONOFAST_CASE(known, name, linear) \
  case Family::known:                      \
    return body(KnownFamily<Family::known>{});
    MONOFAST_FAMILIES(MONOFAST_CASE)
  }
  __builtin_unreachable();  // the binding refuses an unknown family
}

// `activate` for a family that is known only at run time.
template <class T>
MONOFAST_HOST_DEVICE inline Activated<T> activate(const Activation<T>& f, T z) {
  return with_family(f.family, [&](auto known) { return activate<decltype(known)::value>(f, z); });
}

}  // namespace monofast
