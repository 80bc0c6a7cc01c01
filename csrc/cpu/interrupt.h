// Lets Ctrl-C end a long job. Kernels report their work at checkpoints, where now and then the
// thread looks for a signal. An interrupted job unwinds by exception and leaves its results half
// written, so a job that updates state in place must have no checkpoint.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <thread>
#include <utility>

namespace monofast {

// Set by the module. On Python's main thread it runs the handlers of pending signals, and throws
// what they raise.
inline void (*check_signals)() = nullptr;

// The first exception among the threads of a team, which stops the others too.
class Failure {
 public:
  bool happened() const { return happened_.load(std::memory_order_relaxed); }

  // Calls body() unless the team has failed.
  template <class Body>
  void guard(Body&& body) noexcept;

  void rethrow() const {
    if (first_) std::rethrow_exception(first_);
  }

 private:
  std::atomic<bool> happened_{false};
  std::exception_ptr first_;
};

// The work that one thread has done. It outlives a job, so that a call made of many short jobs can
// be interrupted too.
struct Progress {
  int64_t work = 0;  // since the last poll
  std::chrono::steady_clock::time_point next_check{};
  const Failure* team = nullptr;
};
inline thread_local Progress progress;

template <class Body>
void Failure::guard(Body&& body) noexcept {
  const Failure* outer = std::exchange(progress.team, this);  // a handler may run a job itself
  try {
    if (!happened()) body();
  } catch (...) {
    if (!happened_.exchange(true)) first_ = std::current_exception();
  }
  progress.team = outer;
}

__attribute__((noinline, cold)) inline void poll_for_interrupt() {
  // A check takes the GIL, for which a busy Python thread can make it wait 5 ms.
  constexpr std::chrono::milliseconds kBetweenChecks{200};
  struct Abandoned {};
  progress.work = 0;
  if (progress.team && progress.team->happened()) throw Abandoned{};
  const auto now = std::chrono::steady_clock::now();
  if (now < progress.next_check) return;
  progress.next_check = now + kBetweenChecks;
  if (check_signals) check_signals();
}

// `work` is in multiply-adds. Counting them means that a small job never reads the clock.
inline void checkpoint(int64_t work) {
  constexpr int64_t kWorkPerPoll = 1 << 22;
  if ((progress.work += work) > kWorkPerPoll) poll_for_interrupt();
}

// Waits until `left` is zero, and looks for signals meanwhile.
inline void await_zero(const std::atomic<int>& left) {
  while (left > 0) {
    poll_for_interrupt();
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
}

}  // namespace monofast
