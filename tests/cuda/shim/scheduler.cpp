// Built without sanitizers, whose interceptors would slow each switch of stacks a hundredfold.
#include "scheduler.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <random>
#include <string>

namespace shim {

Index thread_index, block_index, block_size, grid_size;
char* shared_memory;
size_t shared_bytes;

namespace {

constexpr unsigned kLanes = 32, kMaxThreads = 1024;
constexpr size_t kStackBytes = 256 << 10;

enum class State { kAtWarpOperation, kAtBarrier, kFinished };

using Registers = void* [5];

struct Fiber {
  Registers registers;
  bool started = false;
  State state;
  Site site;
  WarpOperation operation;
  void* operands;
};

Fiber fibers[kMaxThreads];
Registers scheduler;
const std::function<void()>* kernel_body;
std::minstd_rand directions;

// The barrier that a test has removed, if any.
std::string dropped_file;
int dropped_line = 0;

[[noreturn]] __attribute__((noinline)) void jump(Registers to) { __builtin_longjmp(to, 1); }

__attribute__((noinline)) void suspend(State state, Site site) {
  Fiber& fiber = fibers[thread_index.x];
  fiber.state = state;
  fiber.site = site;
  if (!__builtin_setjmp(fiber.registers)) jump(scheduler);
}

void fiber_main() {
  for (;;) {
    (*kernel_body)();
    suspend(State::kFinished, {"the end of the kernel", 0});
  }
}

[[noreturn]] __attribute__((noinline)) void start(Fiber& fiber) {
  static ucontext_t context;
  fiber.started = true;
  getcontext(&context);
  context.uc_stack.ss_size = kStackBytes;
  context.uc_stack.ss_sp =
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
  fail("could not start a fiber");
}

__attribute__((noinline)) void resume(unsigned thread) {
  thread_index.x = thread;
  if (__builtin_setjmp(scheduler)) return;
  if (!fibers[thread].started) start(fibers[thread]);
  jump(fibers[thread].registers);
}

template <class Visit>
void in_either_direction(unsigned count, Visit visit) {
  const bool backward = directions() >> 16 & 1;
  for (unsigned i = 0; i < count; ++i) visit(backward ? count - 1 - i : i);
}

void require_agreement(const Fiber* first, unsigned count, const char* problem) {
  for (const Fiber* fiber = first; fiber < first + count; ++fiber) {
    if (fiber->state != first->state || fiber->site.line != first->site.line ||
        fiber->site.file != first->site.file) {
      fail(problem, (first->state == State::kFinished ? fiber : first)->site);
    }
  }
}

void run_warp(unsigned warp) {
  Fiber* lanes = fibers + warp * kLanes;
  for (;;) {
    in_either_direction(kLanes, [&](unsigned lane) { resume(warp * kLanes + lane); });
    require_agreement(lanes, kLanes, "the lanes of a warp diverge at a collective operation");
    if (lanes->state != State::kAtWarpOperation) return;
    void* operands[kLanes];
    for (unsigned lane = 0; lane < kLanes; ++lane) operands[lane] = lanes[lane].operands;
    if (lanes->operation) lanes->operation(operands, lanes->site);
  }
}

void run_block(unsigned block) {
  block_index.x = block;
  memset(shared_memory, 0xff, shared_bytes);
  do {
    in_either_direction(block_size.x / kLanes, run_warp);
    require_agreement(fibers, block_size.x, "the warps of a block diverge at a barrier");
  } while (fibers->state != State::kFinished);
}

bool dropped(Site site) { return site.line == dropped_line && site.file == dropped_file; }

}  // namespace

void run_grid(unsigned blocks, unsigned threads, size_t shared, const std::function<void()>& body) {
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  if (threads % kLanes || threads == 0 || threads > kMaxThreads) fail("not a block of whole warps");
  kernel_body = &body;
  grid_size.x = blocks;
  block_size.x = threads;
  shared_bytes = shared;
  // Exactly the bytes asked for, so that AddressSanitizer guards both ends.
  if (posix_memalign(reinterpret_cast<void**>(&shared_memory), 128, shared)) fail("out of memory");
  in_either_direction(blocks, run_block);
  free(shared_memory);
}

void block_barrier(Site site) {
  if (!dropped(site)) suspend(State::kAtBarrier, site);
}

void warp_collective(WarpOperation operation, void* operands, Site site) {
  if (dropped(site)) return;
  fibers[thread_index.x].operation = operation;
  fibers[thread_index.x].operands = operands;
  suspend(State::kAtWarpOperation, site);
}

void fail(const char* problem, Site site) {
  fprintf(stderr, "CUDA shim: %s (%s:%d)\n", problem, site.file, site.line);
  abort();
}

}  // namespace shim

// Makes the barrier on that line do nothing; line 0 restores it.
extern "C" void shim_drop_barrier(const char* file, int line) {
  shim::dropped_file = file;
  shim::dropped_line = line;
}
