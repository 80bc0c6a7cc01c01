// Moves a tile of rows along a Chain.
#pragma once

#include "cuda/chain.h"

namespace monofast::cuda {

// The part of a kernel's parameters that says where its tiles and weights are.
struct TileSpace {
  Packed packed;
  int tile_rows;
  RowLayout layout;
};

// In shared memory, a lane keeps the masks of its 16 sums of a Strip in one word, with sum (r, c)
// at bit 4 r + c. In global memory a word belongs to one row, so that rows can be gathered. For a
// quad, the two are transposes of a 4 x 4 matrix of nibbles.
MONOFAST_DEVICE uint64_t transpose_nibbles(uint64_t words) {
  uint64_t swapped = (words ^ words >> 12) & 0x0000f0f00000f0f0;
  words ^= swapped | swapped << 12;
  swapped = (words ^ words >> 24) & 0x00000000ff00ff00;
  return words ^ (swapped | swapped << 24);
}

// Each method's comment says which barriers it contains.
template <class A>
class Sweeper {
  using T = typename A::T;

 public:
  MONOFAST_DEVICE explicit Sweeper(const TileSpace& space) : space_(space) {}

  MONOFAST_DEVICE Tile<T> tile(const Level& level) const {
    return {reinterpret_cast<T*>(shared_at(level.offset)), tile_stride<T>(level.width)};
  }
  // The kernel's own arrays.
  MONOFAST_DEVICE char* extra() const {
    return shared_at(space_.layout.tile_bytes + 2 * space_.layout.mask_words);
  }

  MONOFAST_DEVICE Weights up(const Chain& chain, int i) const {
    return {packed(chain.links[i].up), chain.levels[i].width, chain.levels[i + 1].width};
  }
  MONOFAST_DEVICE Weights up_with_bias(const Chain& chain, int i) const {
    Weights weights = up(chain, i);
    const int bias = chain.links[i].bias;
    if (bias >= 0) weights.bias = space_.packed.biases + bias * kVectorsPerBlock<float>;
    return weights;
  }
  MONOFAST_DEVICE Weights down(const Chain& chain, int i) const {
    return {packed(chain.links[i].down), chain.levels[i + 1].width, chain.levels[i].width};
  }

  // The network's forward pass from level 0 to the last hidden level, with a barrier before each
  // layer and one at the end.
  template <bool kKeepMasks>
  MONOFAST_DEVICE void activate_hidden(const Chain& chain, int rows) const {
    __syncthreads();
    for (int i = 0; i + 1 < chain.depth; ++i) {
      const Gate to = gate(chain.levels[i + 1]);
      multiply_tile<A>(tile(chain.levels[i]), rows, up_with_bias(chain, i),
                       [&](const Strip& strip) { to.template activate<kKeepMasks>(strip); });
      __syncthreads();
    }
  }

  // to = D (from * weights'), with the masks of `to`, and then a barrier.
  MONOFAST_DEVICE void masked_step(const Level& from, const Level& to, int rows,
                                   const Weights& weights) const {
    const Gate masks = gate(to);
    multiply_tile<A>(tile(from), rows, weights, [&](const Strip& strip) { masks.pass(strip); });
    __syncthreads();
  }

  // The step from level 0 when every row is the unit vector `unit`. It needs no product, only one
  // column of the first link, which is packed among the biases at block `first_link`.
  MONOFAST_DEVICE void masked_unit_step(const Chain& chain, int first_link, int unit,
                                        int rows) const {
    Weights column{};
    column.bias = space_.packed.biases + first_link * kVectorsPerBlock<float> + 4 * unit;
    column.bias_stride = blocks_in(chain.levels[0].width) * kVectorsPerBlock<float>;
    const Gate masks = gate(chain.levels[1]);
    for_each_task(rows, chain.levels[1].width, false, [&](int row, int block, bool) {
      Fragment sums[2] = {};
      const Strip strip{sums, row, block * kBlock, Lane()};
      column.add_bias(strip);
      masks.pass(strip);
    });
    __syncthreads();
  }

  // Backpropagates from the last level, which holds the gradient, while the other levels hold their
  // forward values. Each gradient replaces its level's values, down to level 1. There is no barrier
  // before the first read or after the last.
  template <bool kBiases>
  MONOFAST_DEVICE void descend(const Chain& chain, int rows, const GradientAccumulator<A>& sums,
                               float scale, Tile<T> ones = {}) const {
    for (int i = chain.depth - 1;; --i) {
      const Level &upper = chain.levels[i + 1], &lower = chain.levels[i];
#pragma unroll 1
      for (int bias = 0; bias <= kBiases; ++bias) {  // a loop, so that `add` is inlined once
        const Result result(bias ? chain.links[i].grad_bias : chain.links[i].grad_weight,
                            upper.width, bias ? 1 : lower.width);
        sums.add(result, {tile(upper), bias ? ones : tile(lower)}, rows, scale);
      }
      if (i == 0) return;
      __syncthreads();
      masked_step(upper, lower, rows, down(chain, i));
    }
  }

  // Calls write(word, row, bits) with the masks of each row. No barrier.
  template <class Write>
  MONOFAST_DEVICE void save_masks(int rows, Write write) const {
    for_each_quad(rows, [&](int word, int row, uint64_t* lanes) {
      const uint64_t by_row = transpose_nibbles(*lanes);
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        if (row + 8 * r < rows) write(word, row + 8 * r, static_cast<uint16_t>(by_row >> 16 * r));
      }
    });
  }

  // Takes the masks of each row from read(word, row). No barrier.
  template <class Read>
  MONOFAST_DEVICE void load_masks(int rows, Read read) const {
    for_each_quad(rows, [&](int word, int row, uint64_t* lanes) {
      uint64_t by_row = 0;
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        if (row + 8 * r < rows) by_row |= uint64_t{read(word, row + 8 * r)} << 16 * r;
      }
      *lanes = transpose_nibbles(by_row);
    });
  }

 private:
  // Applies a hidden level's activation, or its derivative, and stores the result in its tile.
  struct Gate {
    Tile<T> tile;
    uint16_t* masks;
    int tile_rows;
    float negative_slope;

    MONOFAST_DEVICE uint16_t& mask(const Strip& strip) const {
      return masks[blocks_in(strip.first_column) * tile_rows + strip.first_row +
                   strip.lane.index()];
    }

    template <bool kKeepMasks>
    MONOFAST_DEVICE void activate(const Strip& strip) const {
      float positive[16];
      Strip::for_each([&](int r, int c) { positive[4 * r + c] = ptx::relu(strip.at(r, c)); });
      if constexpr (kKeepMasks) {
        uint32_t bits = 0;
#pragma unroll
        for (int i = 15; i >= 0; --i) {  // negation sets the top bit unless the value is zero
          bits = __funnelshift_l(0u - __float_as_uint(positive[i]), bits, 1);
        }
        mask(strip) = static_cast<uint16_t>(bits);
      }
      if (negative_slope != 0) {
        Strip::for_each([&](int r, int c) {
          positive[4 * r + c] += negative_slope * fminf(strip.at(r, c), 0);
        });
      }
      Strip::for_each([&](int r, int c) { strip.at(r, c) = positive[4 * r + c]; });
      strip.store<A>(tile);
    }

    // Multiplies by the activation's derivative. ReLU selects zero, since 0 * inf would be NaN.
    MONOFAST_DEVICE void pass(const Strip& strip) const {
      const uint32_t on = mask(strip);
      if (negative_slope == 0) {
        Strip::for_each([&](int r, int c) {
          if (!(on & 1u << (4 * r + c))) strip.at(r, c) = 0;
        });
      } else {
        const uint32_t off = ~on;
        Strip::for_each([&](int r, int c) {
          if (off & 1u << (4 * r + c)) strip.at(r, c) *= negative_slope;
        });
      }
      strip.store<A>(tile);
    }
  };

  MONOFAST_DEVICE char* shared_at(int bytes_per_row) const {
    return shared_after_staging<A>() + bytes_per_row * space_.tile_rows;
  }
  MONOFAST_DEVICE const uint4* packed(int block) const {
    return space_.packed.weights + block * kVectorsPerBlock<T>;
  }
  MONOFAST_DEVICE uint16_t* masks(int word) const {
    return reinterpret_cast<uint16_t*>(shared_at(space_.layout.tile_bytes + 2 * word));
  }
  MONOFAST_DEVICE Gate gate(const Level& level) const {
    return {tile(level), masks(level.first_mask), space_.tile_rows, level.negative_slope};
  }

  // Calls visit(word, row, lanes) for the four words of a quad, which has rows `row` + 8 r.
  template <class Visit>
  MONOFAST_DEVICE void for_each_quad(int rows, Visit visit) const {
    const unsigned quads = static_cast<unsigned>(padded_rows(rows)) / 4;
    for (unsigned i = thread_index(); i < space_.layout.mask_words * quads; i += thread_count()) {
      const int word = i / quads, quad = i % quads;
      visit(word, (quad >> 3) * kWarpRows + (quad & 7),
            reinterpret_cast<uint64_t*>(masks(word)) + quad);
    }
  }

  const TileSpace& space_;
};

}  // namespace monofast::cuda
