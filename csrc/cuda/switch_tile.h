// The sign switch on tiles: products that split each weight by its sign in registers, and the
// element-wise work around them. None of these contains a barrier.
#pragma once

#include "cuda/tile.h"
#include "jobs/activation.h"

namespace monofast::cuda {

// The tiles for W+ and for W-. They are adjacent in memory, so they also form one tall tile.
template <class T>
struct TilePair {
  Tile<T> plus;
  int rows;

  MONOFAST_DEVICE Tile<T> minus() const { return {plus.at(padded_rows(rows), 0), plus.stride}; }
  MONOFAST_DEVICE int stacked_rows() const { return padded_rows(rows) + rows; }
};

// Splits by the sign bit. A zero or a NaN gives the same result on either side.
template <class T>
MONOFAST_DEVICE void split_by_sign(uint4 weights, uint4& plus, uint4& minus) {
  const auto negative = [](uint32_t word) {
    return word & (sizeof(T) == 4 ? 0u - (word >> 31) : (word >> 15 & 0x10001u) * 0xffffu);
  };
  minus = {negative(weights.x), negative(weights.y), negative(weights.z), negative(weights.w)};
  plus = {weights.x ^ minus.x, weights.y ^ minus.y, weights.z ^ minus.z, weights.w ^ minus.w};
}

// out = in.plus W+' + in.minus W-' + bias. On FMA units every row adds its terms in one order, so
// rounding cannot make a larger input give a smaller sum.
template <class A>
MONOFAST_DEVICE void merge_pair(TilePair<typename A::T> in, const Weights& weights,
                                Tile<typename A::T> out) {
  using T = typename A::T;
  const auto step = [&](auto& sums, Tile<T> rest, auto& vectors, Lane lane) {
    constexpr int N = sizeof vectors / sizeof vectors[0];
    uint4 plus[N], minus[N];
#pragma unroll
    for (int n = 0; n < N; ++n) split_by_sign<T>(vectors[n], plus[n], minus[n]);
    A::multiply(sums, rest, plus, lane);
    A::multiply(sums, TilePair<T>{rest, in.rows}.minus(), minus, lane);
  };
  multiply_tile<A>(in.plus, in.rows, weights, step,
                   [&](const Strip& strip) { strip.store<typename A::Unrounded>(out); });
}

// out.plus = in W+' + bias, and out.minus = in W-' + bias.
template <class A>
MONOFAST_DEVICE void fork_pair(Tile<typename A::T> in, const Weights& weights,
                               TilePair<typename A::T> out) {
  using T = typename A::T;
  for_each_task(out.rows, weights.out, false, [&](int row, int block, bool) {
    const Lane lane;
    Fragment sums[2][2] = {};
    Tile<T> rest{in.at(row, 0), in.stride};
    stream_weights<A, 1>(weights, block, lane, [&](const uint4(&vectors)[1]) {
      uint4 halves[2];
      split_by_sign<T>(vectors[0], halves[0], halves[1]);
      A::multiply(sums, rest, halves, lane);
      rest.data += kPerStep<T>;
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Strip strip{sums[half], row, block * kBlock, lane};
      weights.add_bias(strip);
      strip.store<typename A::Unrounded>(half ? out.minus() : out.plus);
    }
  });
}

// 16 bytes of a row, converted to float32.
template <class A>
struct Values {
  using T = typename A::T;
  static constexpr int kCount = kPerVector<T>;
  float at[kCount];

  template <class Value>
  static MONOFAST_DEVICE Values of(Value value) {
    Values values;
#pragma unroll
    for (int i = 0; i < kCount; ++i) values.at[i] = value(i);
    return values;
  }
  static MONOFAST_DEVICE Values load(Tile<T> from, int row, int column) {
    const uint4 vector = *reinterpret_cast<const uint4*>(from.at(row, column));
    T stored[kCount];
    memcpy(stored, &vector, sizeof vector);
    return of([&](int i) { return A::widen(stored[i]); });
  }
  static MONOFAST_DEVICE Values read(GlobalRows<T> from, int row, int column) {
    T stored[kCount];
    from.read(stored, row, column);
    return of([&](int i) { return A::widen(stored[i]); });
  }

  // Stores the values, rounded as operands of a product.
  MONOFAST_DEVICE void store(Tile<T> to, int row, int column) const {
    *reinterpret_cast<uint4*>(to.at(row, column)) = narrowed<A>();
  }
  MONOFAST_DEVICE void write(GlobalRows<T> to, int row, int column) const {
    to.write(narrowed<typename A::Unrounded>(), row, column);
  }

 private:
  template <class Rounding>
  MONOFAST_DEVICE uint4 narrowed() const {
    alignas(sizeof(uint4)) T stored[kCount];
#pragma unroll
    for (int i = 0; i < kCount; i += 2) Rounding::store_pair(stored + i, at[i], at[i + 1]);
    uint4 vector;
    memcpy(&vector, stored, sizeof vector);
    return vector;
  }
};

// The activation of Values, with one branch on the family for all of them.
template <class A>
struct ActivatedValues {
  Activated<float> at[Values<A>::kCount];

  MONOFAST_DEVICE ActivatedValues(const Activation<float>& f, const Values<A>& z) {
    with_family(f.family, [&](auto known) {
#pragma unroll
      for (int i = 0; i < Values<A>::kCount; ++i) {
        at[i] = activate<decltype(known)::value>(f, z.at[i]);
      }
    });
  }
};

}  // namespace monofast::cuda
