// bfloat16 and float16 as bits, for code that must build with any host compiler.
#pragma once

#include <cstring>

#include "jobs/context.h"

namespace monofast {

template <class To, class From>
MONOFAST_HOST_DEVICE inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

MONOFAST_HOST_DEVICE inline float from_bfloat16(uint16_t bits) {
  return bit_cast<float>(uint32_t{bits} << 16);
}

// Rounds to nearest, ties to even.
MONOFAST_HOST_DEVICE inline uint16_t to_bfloat16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

MONOFAST_HOST_DEVICE inline float from_float16(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7fff;
  const uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7c00 ? 224u : 112u) << 23);
  const uint32_t subnormal = bit_cast<uint32_t>(static_cast<int32_t>(magnitude) * 0x1p-24f);
  return bit_cast<float>((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000u) << 16);
}

// Rounds to nearest, ties to even.
MONOFAST_HOST_DEVICE inline uint16_t to_float16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & 0x7fffffff;
  const uint32_t normal = (magnitude - (112u << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  // The last bit of 0.5 is worth 2^-24, so adding it rounds to float16's subnormal grid.
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - 0x3f000000;
  const uint32_t finite = magnitude < (113u << 23) ? subnormal : normal;
  const uint32_t special = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
  return (magnitude < (143u << 23) ? finite : special) | (bits >> 16 & 0x8000);
}

// Element i of an array of `dtype`, whose acc type is T.
template <class T>
MONOFAST_HOST_DEVICE inline T read_element(const void* data, DType dtype, int64_t i) {
  if (dtype == DType::kBFloat16) return from_bfloat16(static_cast<const uint16_t*>(data)[i]);
  if (dtype == DType::kFloat16) return from_float16(static_cast<const uint16_t*>(data)[i]);
  return static_cast<const T*>(data)[i];
}

template <class T>
MONOFAST_HOST_DEVICE inline void write_element(void* data, DType dtype, int64_t i, T value) {
  if (dtype == DType::kBFloat16) {
    static_cast<uint16_t*>(data)[i] = to_bfloat16(static_cast<float>(value));
  } else if (dtype == DType::kFloat16) {
    static_cast<uint16_t*>(data)[i] = to_float16(static_cast<float>(value));
  } else {
    static_cast<T*>(data)[i] = value;
  }
}

}  // namespace monofast
