// The only contact with the CUDA runtime. Nothing here allocates or synchronises, so every job can
// be captured in a CUDA graph.
#pragma once

#include <cuda_runtime.h>

#include <array>

#include "jobs/context.h"

namespace monofast::cuda {

struct DeviceLimits {
  int multiprocessors;
  int shared_per_multiprocessor;
  int shared_per_block;  // after opting in
  int shared_reserved;   // what the driver adds to each block
};

DeviceLimits device_limits(int device);

// Throws unless `status` is success; `action` completes "CUDA could not".
void check(cudaError_t status, const char* action);

// Makes a device current for a scope. It restores the driver's context and not the device index,
// because selecting a device that the program never used would allocate a context on it.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  DeviceGuard(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  void* previous_ = nullptr;
  int (*restore_)(void*) = nullptr;
};

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
};

// Checks the grid and lets the kernel have its shared memory.
void prepare_launch(int device, const void* kernel, const Grid& grid);

// Every kernel takes one struct. An empty grid launches nothing.
template <class Parameters>
void launch(const Context& context, void (*kernel)(Parameters), const Grid& grid,
            const Parameters& parameters) {
  static_assert(sizeof(Parameters) <= 4096, "the limit on a kernel's parameters");
  if (grid.blocks == 0) return;
  const DeviceGuard guard(context.device);
  prepare_launch(context.device, reinterpret_cast<const void*>(kernel), grid);
  void* arguments[] = {const_cast<Parameters*>(&parameters)};
  using Kernel = void(Parameters);  // which CUDA 12 cannot deduce
  check(cudaLaunchKernel<Kernel>(kernel, dim3(static_cast<unsigned>(grid.blocks)),
                                 dim3(grid.threads), arguments, grid.shared_bytes,
                                 reinterpret_cast<cudaStream_t>(context.stream)),
        "launch a kernel");
}

// Lays out a job's scratch arrays, so that one trip to torch's allocator serves them all.
class Scratch {
 public:
  // `pointer` is set by allocate(), and must stay where it is until then.
  template <class T>
  void reserve(T*& pointer, int64_t count) {
    requests_.at(count_++) = {&pointer, bytes_, [](void* pointer, char* address) {
                                *static_cast<T**>(pointer) = reinterpret_cast<T*>(address);
                              }};
    bytes_ += round_up(count * sizeof(T), 256);
  }

  void allocate(const Context& context) const {
    char* base = static_cast<char*>(context.allocate(bytes_));
    for (int i = 0; i < count_; ++i) {
      requests_[i].assign(requests_[i].pointer, base + requests_[i].offset);
    }
  }

 private:
  struct Request {
    void* pointer;
    size_t offset;
    void (*assign)(void* pointer, char* address);
  };
  std::array<Request, 5> requests_;
  int count_ = 0;
  size_t bytes_ = 0;
};

}  // namespace monofast::cuda
