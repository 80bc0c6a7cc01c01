// Chooses the tile height and the grid from a kernel's needs and the device's limits.
#pragma once

#include <algorithm>
#include <optional>
#include <stdexcept>

#include "cuda/arithmetic.h"
#include "cuda/runtime.h"

namespace monofast::cuda {

// The launch bound of every tile kernel. It allows 128 registers, so this many threads also fit
// on a multiprocessor however they are split into blocks.
constexpr int kMaxThreads = 512;

// A block's shared memory is the arithmetic's staging area, then the kernel's own arrays.
struct SharedNeeds {
  int widest;  // the widest product that matters, in columns
  int64_t per_row;
  int per_thread = 0;
  int fixed = 0;
};

struct TilePlan {
  int tile_rows;
  int threads;
  int shared_bytes;
  int resident_blocks;  // on the whole device

  Grid grid(int64_t tiles) const {
    return {std::min<int64_t>(tiles, resident_blocks), threads, shared_bytes};
  }
};

// Empty if not even the smallest tile fits.
inline std::optional<TilePlan> find_plan(int device, DType dtype, bool allow_tf32,
                                         const SharedNeeds& needs, int64_t rows) {
  const DeviceLimits limits = device_limits(device);
  const int staging = with_arithmetic(
      dtype, allow_tf32, [](auto arithmetic) { return decltype(arithmetic)::kStagingPerWarp; });
  // Enough warps for one 32 x 32 product each on a tile of 128 rows.
  const int threads = needs.widest <= 32 ? 128 : needs.widest <= 64 ? 256 : kMaxThreads;
  const int overhead = threads / kWarp * staging + threads * needs.per_thread + needs.fixed;
  for (int blocks = kMaxThreads / threads; blocks >= 1; blocks /= 2) {
    const int budget = std::min(limits.shared_per_block,
                                limits.shared_per_multiprocessor / blocks - limits.shared_reserved);
    // Tall tiles spread the cost of reading weights and adding to gradients over more rows, but it
    // matters more that every multiprocessor gets a tile.
    for (int tile_rows : {256, 192, 128, 96, 64, kWarpRows}) {
      const int64_t bytes = overhead + tile_rows * needs.per_row;
      const bool enough = tile_rows == kWarpRows || rows / tile_rows >= limits.multiprocessors;
      if (bytes <= budget && enough) {
        return TilePlan{tile_rows, threads, static_cast<int>(bytes),
                        blocks * limits.multiprocessors};
      }
    }
  }
  return std::nullopt;
}

inline TilePlan plan_tiles(const Context& context, DType dtype, const SharedNeeds& needs,
                           int64_t rows) {
  if (auto plan = find_plan(context.device, dtype, context.allow_tf32, needs, rows)) return *plan;
  throw std::invalid_argument("the layers do not fit in shared memory");
}

// Where a tile kernel's own arrays start.
template <class A>
MONOFAST_DEVICE char* shared_after_staging() {
  return ptx::shared_memory() + warp_count() * A::kStagingPerWarp;
}

}  // namespace monofast::cuda
