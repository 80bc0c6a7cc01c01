// Drawing a constraint's probe points. Every value is a function of its position and of a key, so
// a recomputed forward pass draws the same points, and all devices share the code below.
#pragma once

#include <cmath>

#include "jobs/half.h"

namespace monofast {

enum class Source {
  kRows,   // rows of the batch
  kMoved,  // those rows, with one constrained feature, or all, moved anywhere in its range
  kBox,    // uniform in the box
};
inline constexpr const char* kSourceNames[] = {"rows", "moved", "box"};

struct DrawProbes {
  DType dtype;
  int64_t rows;
  int inputs;
  const void* x;           // [rows, inputs]
  const void* box;         // acc [2, inputs]: low and high; +inf and -inf before any data
  const uint8_t* pinned;   // [inputs]: the user gave this column's range, so data leaves it alone
  const int64_t* counter;  // seed and step

  int n_features;
  const int32_t* features;  // the constrained columns
  int count;                // constraints
  const int32_t* columns;   // [count]: each one's feature
  const void* signs;        // acc [count]

  int n_sources;
  Source sources[3];
  int n_probes;        // per source; 0 asks for `extent` and `signed_width` only
  bool allow_missing;  // the model may handle values that are not finite

  void* probes;  // [n_sources, n_probes, inputs]
  void* extent;  // acc [2, inputs]: the low and the high of the batch's finite values
  void*
      signed_width;  // acc [count]: sign times box width; NaN if the batch has a value not allowed
};

MONOFAST_HOST_DEVICE inline uint32_t mix(uint32_t bits) {  // the finaliser of MurmurHash3
  bits = (bits ^ (bits >> 16)) * 0x85ebca6bu;
  bits = (bits ^ (bits >> 13)) * 0xc2b2ae35u;
  return bits ^ (bits >> 16);
}

MONOFAST_HOST_DEVICE inline uint32_t random_bits(uint32_t key, uint32_t index) {
  return mix(key + index * 0x9e3779b9u);
}

// Column `col`'s term of the batch's hash, which is the sum over columns. It covers the first and
// the last row: enough to tell micro-batches and ranks apart.
template <class T>
MONOFAST_HOST_DEVICE uint32_t batch_hash_term(const DrawProbes& job, int col) {
  const auto bits = [&](int64_t row) {
    const T value = read_element<T>(job.x, job.dtype, row * job.inputs + col);
    return bit_cast<uint32_t>(static_cast<float>(value));
  };
  return mix(random_bits(bits(0), col) ^ bits(job.rows - 1));
}

MONOFAST_HOST_DEVICE inline uint32_t probe_key(const DrawProbes& job, uint32_t batch_hash) {
  uint32_t key = batch_hash;
  for (int i = 0; i < 2; ++i) {
    const uint64_t word = job.counter[i];
    key = random_bits(random_bits(key, static_cast<uint32_t>(word)), word >> 32);
  }
  return key;
}

// The random choices of one probe.
struct Probe {
  uint32_t key;  // for its coordinates
  int64_t row;   // the row that it starts from; probes spread evenly over the batch
  int moved;     // kMoved: the index into `features` of the one to move, or -1 for all

  MONOFAST_HOST_DEVICE Probe(const DrawProbes& job, uint32_t call_key, int source, int index) {
    key = random_bits(mix(call_key), source * job.n_probes + index);
    row = (call_key + index * job.rows / job.n_probes) % job.rows;
    moved = (key & 1) ? -1 : static_cast<int>((key >> 1) % job.n_features);
  }

  template <class T>
  MONOFAST_HOST_DEVICE T uniform(int col, T low, T high) const {
    const T fraction = static_cast<int32_t>(random_bits(key, col + 1) >> 8) * T(0x1p-24);
    const T value = low + fraction * (high - low);
    return value > high ? high : value;  // NaN, so missing, in a column that has no range yet
  }
};

// The range to probe in a column: the box, widened by the batch unless it is pinned.
template <class T>
struct Range {
  T low, high;

  MONOFAST_HOST_DEVICE Range(const DrawProbes& job, int col) {
    const T *box = static_cast<const T*>(job.box), *extent = static_cast<const T*>(job.extent);
    low = box[col], high = box[job.inputs + col];
    if (job.pinned[col]) return;
    // In this order, an end that weight averaging has turned into NaN counts as empty.
    low = low < extent[col] ? low : extent[col];
    high = high > extent[job.inputs + col] ? high : extent[job.inputs + col];
  }
};

// Needs `extent`. The width is the box's, which all ranks and micro-batches share. Until the box
// has one, it is the batch's; a column that has been constant so far is measured in its own units.
template <class T>
MONOFAST_HOST_DEVICE void write_signed_width(const DrawProbes& job, int c, bool finite_batch) {
  const int col = job.columns[c];
  const T* box = static_cast<const T*>(job.box);
  T width = box[job.inputs + col] - box[col];
  if (!(width > 0)) {
    const Range<T> range(job, col);
    width = range.high > range.low ? range.high - range.low : T(1);
  }
  static_cast<T*>(job.signed_width)[c] =
      finite_batch || job.allow_missing ? static_cast<const T*>(job.signs)[c] * width : T(NAN);
}

}  // namespace monofast
