// The four ways to multiply: float32 on FMA units, and TF32, bfloat16 and float16 on tensor cores.
// All work on 16 x 16 blocks and sum in float32, so the tile code above them is written once.
//
// Each provides:
//   T, widen, narrow               the storage type and its conversions
//   operand, store_pair            the rounding of what goes into tiles and packed weights
//   Unrounded                      the arithmetic whose store_pair keeps all the precision of T
//   weight_cell                    the order of a packed block of weights
//   multiply                       one step of 32 rows of a tile times packed weights
//   outer, outer_cell              sums over rows of the outer products of two tiles
#pragma once

#include <stdexcept>

#include "cuda/warp.h"
#include "jobs/context.h"

namespace monofast::cuda {

constexpr int kBlock = 16;
constexpr int kBlockSize = kBlock * kBlock;
constexpr int kWarpRows = 32;  // the rows that a warp multiplies at once

MONOFAST_HOST_DEVICE constexpr int blocks_in(int width) {
  return static_cast<unsigned>(width + kBlock - 1) / kBlock;
}

struct Cell {
  int row, column;
};

// One lane's part of a 16 x 16 block of sums.
struct Fragment {
  float value[8];
};

// Where value i of a lane's fragment lies: tensor cores' layout, for two 16 x 8 halves.
MONOFAST_DEVICE Cell fragment_cell(int lane, int i) {
  return {lane / 4 + 8 * (i / 2 % 2), 8 * (i / 4) + 2 * (lane % 4) + i % 2};
}

// A product advances by steps of 32 bytes of its inputs. For each step and block of outputs, every
// lane takes one 16-byte vector of packed weights.
template <class T>
constexpr int kPerStep = 32 / sizeof(T);

// Rows in shared memory. They start an odd multiple of 16 bytes apart, which spreads any 8
// consecutive rows over all banks.
template <class T>
struct Tile {
  T* data;
  int stride;

  MONOFAST_DEVICE T* at(int row, int column) const { return data + row * stride + column; }
};

struct Float32 {
  using T = float;
  using Unrounded = Float32;
  // The bytes of shared memory in which a warp stages its weights, so that every lane can read
  // them. The staging area comes first in the block's shared memory.
  static constexpr int kStagingPerWarp = 2 * kWarp * sizeof(uint4);
  static constexpr int kStepsAhead = 1;        // of weights to prefetch
  static constexpr bool kNarrowRange = false;  // whether gradients need scaling to fit in T

  static MONOFAST_DEVICE float widen(T value) { return value; }
  static MONOFAST_DEVICE T narrow(float value) { return value; }
  static MONOFAST_DEVICE T operand(T value) { return value; }
  static MONOFAST_DEVICE void store_pair(T* to, float a, float b) {
    *reinterpret_cast<float2*>(to) = make_float2(a, b);
  }

  // For each input in turn, the four outputs of each lane of a quad.
  static MONOFAST_DEVICE Cell weight_cell(int i) {
    return {8 * (i / 2 % 2) + 2 * (i / 4 % 4) + i % 2, i / kBlock};
  }

  // sums[n][m] += rows 16 m to 16 m + 15 of `in`, times block n of the weights. Each sum takes its
  // terms in the order of the inputs.
  template <int N>
  static MONOFAST_DEVICE void multiply(Fragment (&sums)[2][2], Tile<T> in,
                                       const uint4 (&weights)[N], Lane lane) {
    uint4* staged = reinterpret_cast<uint4*>(ptx::shared_memory() + lane.warp() * kStagingPerWarp);
    __syncwarp();
#pragma unroll
    for (int n = 0; n < N; ++n) staged[n * kWarp + lane.index()] = weights[n];
    __syncwarp();
    const float4* columns = reinterpret_cast<const float4*>(staged) + lane.in_quad();
#pragma unroll
    for (int k0 = 0; k0 < kPerStep<T>; k0 += 4) {
      float a[4][4];
#pragma unroll
      for (int r = 0; r < 4; ++r) load4(a[r], in.at(lane.quad() + 8 * r, k0));
#pragma unroll
      for (int k = 0; k < 4; ++k) {
#pragma unroll
        for (int n = 0; n < N; ++n) {
          float b[4];
          load4(b, columns + n * kWarp + (k0 + k) * 4);
#pragma unroll
          for (int i = 0; i < 16; ++i) {
            float& sum = sums[n][i / 8].value[i % 8];
            sum = fmaf(a[i / 8 * 2 + i / 2 % 2][k], b[i / 4 % 2 * 2 + i % 2], sum);
          }
        }
      }
    }
  }

  // Adjacent cells, so that a lane reads its operands as vectors.
  static MONOFAST_DEVICE Cell outer_cell(int lane, int i) {
    return {2 * (lane / 4) + i / 4, 4 * (lane % 4) + i % 4};
  }

  // sums[m][n] += left[m]' right[n], for the first 16 x 16 block of each of those tiles.
  template <int N>
  static MONOFAST_DEVICE void outer(Fragment (&sums)[N][N], const Tile<T> (&left)[N],
                                    const Tile<T> (&right)[N], Lane lane) {
#pragma unroll 4
    for (int r = 0; r < kBlock; ++r) {
      float2 a[N];
      float b[N][4];
#pragma unroll
      for (int n = 0; n < N; ++n) {
        a[n] = *reinterpret_cast<const float2*>(left[n].at(r, 2 * lane.quad()));
        load4(b[n], right[n].at(r, 4 * lane.in_quad()));
      }
#pragma unroll
      for (int block = 0; block < N * N; ++block) {
        const int m = block / N, n = block % N;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          float& sum = sums[m][n].value[i];
          sum = fmaf(i < 4 ? a[m].x : a[m].y, b[n][i % 4], sum);
        }
      }
    }
  }

 private:
  static MONOFAST_DEVICE void load4(float (&to)[4], const void* from) {
    const float4 vector = *static_cast<const float4*>(from);
    to[0] = vector.x, to[1] = vector.y, to[2] = vector.z, to[3] = vector.w;
  }
};

// Measured in bytes, the operands of all three tensor-core instructions have one layout.
template <class Format, class Storage>
struct TensorCores {
  using T = Storage;
  static constexpr int kStagingPerWarp = 0;
  static constexpr int kStepsAhead = 3;
  static constexpr int kPerWord = 4 / sizeof(T);

  // Each lane's vector holds the B operands of two instructions, one per 8 outputs.
  static MONOFAST_DEVICE Cell weight_cell(int i) {
    const int word = i / kPerWord % 4, lane = i / (4 * kPerWord) % kWarp;
    const int step = i / (4 * kPerWord * kWarp);
    return {8 * (word / 2) + lane / 4,
            (8 * step + 4 * (word % 2) + lane % 4) * kPerWord + i % kPerWord};
  }

  template <int N>
  static MONOFAST_DEVICE void multiply(Fragment (&sums)[2][2], Tile<T> in,
                                       const uint4 (&weights)[N], Lane lane) {
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      uint32_t a[4];
      ptx::load_matrices(a, in.at(16 * m + lane.index() % 16, lane.index() / 16 * kPerStep<T> / 2));
#pragma unroll
      for (int n = 0; n < N; ++n) {
        Format::mma(sums[n][m].value, a, weights[n].x, weights[n].y);
        Format::mma(sums[n][m].value + 4, a, weights[n].z, weights[n].w);
      }
    }
  }

  static MONOFAST_DEVICE Cell outer_cell(int lane, int i) { return fragment_cell(lane, i); }

  template <int N>
  static MONOFAST_DEVICE void outer(Fragment (&sums)[N][N], const Tile<T> (&left)[N],
                                    const Tile<T> (&right)[N], Lane lane) {
#pragma unroll
    for (int r = 0; r < kBlock; r += kPerStep<T>) {
      uint32_t a[N][4], b[N][4];
#pragma unroll
      for (int n = 0; n < N; ++n) {
        load_transposed<false>(a[n], left[n], r, lane);
        load_transposed<true>(b[n], right[n], r, lane);
      }
#pragma unroll
      for (int block = 0; block < N * N; ++block) {
        const int m = block / N, n = block % N;
        Format::mma(sums[m][n].value, a[m], b[n][0], b[n][1]);
        Format::mma(sums[m][n].value + 4, a[m], b[n][2], b[n][3]);
      }
    }
  }

 private:
  // The transpose of 16 columns, as an A operand or as two B operands. Both are the four quarters
  // of a block, in different orders.
  template <bool kB>
  static MONOFAST_DEVICE void load_transposed(uint32_t (&words)[4], Tile<T> tile, int row,
                                              Lane lane) {
    const auto quarter = [](int i) { return kB ? Cell{i % 2, i / 2} : Cell{i / 2, i % 2}; };
    if constexpr (sizeof(T) == 2) {
      const Cell q = quarter(lane.index() / 8);
      ptx::load_matrices_transposed(words,
                                    tile.at(row + lane.index() % 8 + 8 * q.row, 8 * q.column));
    } else {
      // The rows can be summed in any order, and this order has no bank conflicts.
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Cell q = quarter(i);
        words[i] =
            __float_as_uint(*tile.at(row + 2 * lane.in_quad() + q.row, lane.quad() + 8 * q.column));
      }
    }
  }
};

struct Tf32 : TensorCores<Tf32, float> {
  using Unrounded = Float32;
  static constexpr bool kNarrowRange = false;

  static MONOFAST_DEVICE float widen(T value) { return value; }
  static MONOFAST_DEVICE T narrow(float value) { return value; }
  static MONOFAST_DEVICE T operand(T value) { return ptx::round_tf32(value); }
  static MONOFAST_DEVICE void store_pair(T* to, float a, float b) {
    Float32::store_pair(to, operand(a), operand(b));
  }
  static MONOFAST_DEVICE void mma(float* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    ptx::mma_tf32(c, a, b0, b1);
  }
};

template <class Format>
struct HalfPrecision : TensorCores<Format, uint16_t> {
  using Unrounded = Format;

  static MONOFAST_DEVICE uint16_t narrow(float value) { return Format::pack(value, 0) & 0xffff; }
  static MONOFAST_DEVICE uint16_t operand(uint16_t value) { return value; }
  static MONOFAST_DEVICE void store_pair(uint16_t* to, float a, float b) {
    *reinterpret_cast<uint32_t*>(to) = Format::pack(a, b);
  }
};

struct BFloat16 : HalfPrecision<BFloat16> {
  static constexpr bool kNarrowRange = false;

  static MONOFAST_DEVICE float widen(T bits) { return __uint_as_float(uint32_t{bits} << 16); }
  static MONOFAST_DEVICE uint32_t pack(float a, float b) { return ptx::pack_bf16(a, b); }
  static MONOFAST_DEVICE void mma(float* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    ptx::mma_bf16(c, a, b0, b1);
  }
};

struct Float16 : HalfPrecision<Float16> {
  static constexpr bool kNarrowRange = true;

  static MONOFAST_DEVICE float widen(T bits) { return ptx::widen_f16(bits); }
  static MONOFAST_DEVICE uint32_t pack(float a, float b) { return ptx::pack_f16(a, b); }
  static MONOFAST_DEVICE void mma(float* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    ptx::mma_f16(c, a, b0, b1);
  }
};

// Calls `function` with a value of the arithmetic for `dtype`.
template <class Function>
auto with_arithmetic(DType dtype, bool allow_tf32, Function function) {
  switch (dtype) {
    case DType::kFloat32:
      return allow_tf32 ? function(Tf32{}) : function(Float32{});
    case DType::kBFloat16:
      return function(BFloat16{});
    case DType::kFloat16:
      return function(Float16{});
    default:
      throw std::invalid_argument("the CUDA kernels take float32, bfloat16 and float16");
  }
}

}  // namespace monofast::cuda
