// Lays several arrays out in one block of memory. Allocating a tensor costs as much as running a
// small job, so a program keeps all that passes between its jobs in one tape or one scratch block.
#pragma once

#include <utility>

#include "jobs/context.h"

namespace monofast {

// From one multiple of this many rows to the next, every tape grows by the same number of bytes.
// That lets compiled code size a tape for a number of rows that is only a symbol.
constexpr int kTapeRows = 256;

class Workspace {
 public:
  // Without `base`, it only counts bytes, and every array is null.
  explicit Workspace(void* base = nullptr) : base_(static_cast<char*>(base)) {}

  template <class T = void>
  T* take(int64_t count, DType dtype) {
    const int64_t offset =
        std::exchange(bytes_, bytes_ + round_up(count * size_of(dtype), kAlignment));
    return base_ ? reinterpret_cast<T*>(base_ + offset) : nullptr;
  }

  int64_t bytes() const { return bytes_; }

 private:
  static constexpr int kAlignment = 256;  // what CUDA's allocator gives, and a whole cache line

  char* base_;
  int64_t bytes_ = 0;
};

// Calls place(workspace), which lays its arrays out from `base`, and returns the bytes they take.
template <class Place>
int64_t lay_out(void* base, Place&& place) {
  Workspace workspace(base);
  place(workspace);
  return workspace.bytes();
}

// Lays arrays out in memory that lasts for the present call.
template <class Place>
void lay_out_scratch(const Context& context, Place&& place) {
  if (const int64_t bytes = lay_out(nullptr, place)) lay_out(context.allocate(bytes), place);
}

}  // namespace monofast
