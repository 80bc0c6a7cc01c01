// Runs a CUDA grid on one host thread, with a fiber for each thread of a block.
//
// A warp runs alone until all of it waits at __syncthreads, and a lane runs alone until it reaches
// a warp-wide operation. That is the most uneven schedule that CUDA allows, and its direction is
// drawn anew each time, so a missing barrier shows up as a wrong or poisoned result.
#pragma once

#include <cstddef>
#include <functional>

namespace shim {

// Where an operation stands in the kernel's source. Threads that meet must agree on it.
struct Site {
  const char* file;
  int line;

  static constexpr Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }
};

struct Index {
  unsigned x;
};
extern Index thread_index, block_index, block_size, grid_size;

// The running block's shared memory, which starts out as NaNs.
extern char* shared_memory;
extern size_t shared_bytes;

void run_grid(unsigned blocks, unsigned threads, size_t shared, const std::function<void()>& body);

void block_barrier(Site site);

// Waits for all 32 lanes, then calls `operation` once with every lane's `operands`.
using WarpOperation = void (*)(void* const* operands, Site site);
void warp_collective(WarpOperation operation, void* operands, Site site);

[[noreturn]] void fail(const char* problem, Site site = Site::here());

}  // namespace shim
