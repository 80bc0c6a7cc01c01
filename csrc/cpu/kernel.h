// What every CPU kernel file starts from: its entry point, scratch memory, threads and dtypes.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "cpu/interrupt.h"
#include "cpu/simd.h"
#include "jobs/context.h"

namespace monofast::MONOFAST_ISA {

// Specialised by the kernel files; dispatch.h picks the instruction set.
template <class Job>
void run(const Context& context, const Job& job);

// Calls body(T{}) with the type in which `dtype` is computed.
template <class Body>
void with_acc_type(DType dtype, Body&& body) {
  dtype == DType::kFloat64 ? body(double{}) : body(float{});
}

// Cache-line-aligned scratch memory that lives as long as the arena. One per thread.
class Arena {
 public:
  template <class T>
  T* uninitialised(int64_t count) {
    const int64_t bytes = round_up(count * sizeof(T), kLine);
    if (bytes > kChunk / 2 || bytes == 0) return reinterpret_cast<T*>(allocate(bytes));
    if (bytes > end_ - next_) next_ = allocate(kChunk), end_ = next_ + kChunk;
    return reinterpret_cast<T*>(std::exchange(next_, next_ + bytes));
  }

  template <class T>
  T* zeros(int64_t count) {
    T* data = uninitialised<T>(count);
    std::fill_n(data, count, T{});
    return data;
  }

 private:
  static constexpr int64_t kLine = 64;
  // Small arrays share a chunk, except under AddressSanitizer, which must see each one's bounds.
#ifdef __SANITIZE_ADDRESS__
  static constexpr int64_t kChunk = 0;
#else
  static constexpr int64_t kChunk = 1 << 15;
#endif

  char* allocate(int64_t bytes) {
    blocks_.push_back(std::unique_ptr<char[]>(new char[bytes + kLine]));
    return reinterpret_cast<char*>(
        round_up(reinterpret_cast<uintptr_t>(blocks_.back().get()), kLine));
  }

  char *next_ = nullptr, *end_ = nullptr;
  std::vector<std::unique_ptr<char[]>> blocks_;
};

// [0, size) cut into `count` nearly equal tasks. Results depend on the cuts, never on which thread
// takes a task, so equal inputs and thread counts give equal bits.
struct Tasks {
  int64_t size;
  double work;  // multiply-adds
  int count, step = 1;

  // At most `most` tasks, each worth waking a thread for. `cost` is multiply-adds per item.
  Tasks(int64_t size, int64_t cost, int64_t most)
      : size(size), work(static_cast<double>(size) * cost) {
    constexpr double kLeastWork = 5e5;
    const double affordable = work / kLeastWork;
    count = static_cast<int>(std::max(1.0, std::min<double>(affordable, std::min(size, most))));
  }

  // A few tasks per thread even out a core that is slowed by other work.
  static Tasks balanced(const Context& context, int64_t size, int64_t cost) {
    constexpr int64_t kLeastItems = 256, kMostPerThread = 8;
    const int64_t per_thread = size / (kLeastItems * context.threads);
    return {size, cost, context.threads * std::clamp<int64_t>(per_thread, 1, kMostPerThread)};
  }

  // The same tasks, cut only at multiples of `items`.
  Tasks in_steps_of(int items) const {
    Tasks tasks = *this;
    tasks.step = items;
    tasks.count = static_cast<int>(std::min<int64_t>(count, ceil_div(size, items)));
    return tasks;
  }

  // Calls body(task, begin, end) for every task.
  template <class Body>
  void run(const Context& context, Body&& body) const {
    if (count == 1) return body(0, int64_t{0}, size);
    const auto cut = [&](int i) { return std::min(size, ceil_div(size, step) * i / count * step); };
    const auto run_task = [&](int i) { body(i, cut(i), cut(i + 1)); };
    if (context.threads == 1) {
      for (int i = 0; i < count; ++i) run_task(i);
      return;
    }
    // Only the calling thread can see a signal, so in a long job it must not idle in the barrier.
    constexpr double kLongWork = 1e9;
    Failure failure;
    std::atomic<int> left{count};
    // Always use the whole team: libgomp destroys the threads that a smaller team leaves out.
#pragma omp parallel num_threads(context.threads)
    {
#pragma omp for schedule(dynamic) nowait
      for (int i = 0; i < count; ++i) {
        failure.guard([&] { run_task(i); });
        --left;
      }
#pragma omp master
      if (work > kLongWork) failure.guard([&] { await_zero(left); });
    }
    failure.rethrow();
  }
};

}  // namespace monofast::MONOFAST_ISA
