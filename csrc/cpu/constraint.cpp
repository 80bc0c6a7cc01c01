// A constraint's small jobs, which one thread finishes sooner than a team could start.
#include "cpu/matrix.h"
#include "jobs/dual.h"
#include "jobs/probes.h"

namespace monofast::MONOFAST_ISA {
namespace {

struct Alone {
  bool first() const { return true; }

  template <class Body>
  void each(int count, Body&& body) const {
    for (int i = 0; i < count; ++i) body(i);
  }

  template <class Body>
  double sum(int64_t count, Body&& body) const {
    double total = 0;
    for (int64_t i = 0; i < count; ++i) total += body(i);
    return total;
  }
};

template <class Job>
void perform_alone(const Job& job) {
  with_real(job.real, [&](auto real) { perform<decltype(real)>(job, Alone{}); });
}

// Writes the batch's extent, and says whether all of the batch is finite.
template <class T>
bool measure_batch(const DrawProbes& job, Arena& arena) {
  const int inputs = job.inputs;
  const auto tile = Matrix<T>::uninitialised(arena, kBlock, inputs);
  const auto extent = Matrix<T>::uninitialised(arena, 2, inputs);
  Flags<T> bad{};
  for_runs(int64_t{0}, job.rows, kBlock, [&](int64_t first, int rows) {
    read_rows(Array::of(job.x, job.dtype, rows, inputs, first), tile, 0, rows);
    for (int col = 0; col < inputs; col += kLanes<T>) {
      const T* values = tile.at(0, col);
      Vec<T> low = load(first ? extent.at(0, col) : values);
      Vec<T> high = load(first ? extent.at(1, col) : values);
      for (int r = 0; r < rows; ++r, values += tile.row_stride) {
        const Vec<T> value = load(values);
        low = value < low ? value : low;
        high = value > high ? value : high;
        bad |= value * 0 != 0;
      }
      store(extent.at(0, col), low);
      store(extent.at(1, col), high);
    }
  });
  write_rows(extent, Array::of(job.extent, real_dtype(job.dtype), 2, inputs), 0, 2);
  return bits_of<T>(bad) == 0;
}

template <class T>
void draw_probes(const DrawProbes& job) {
  Arena arena;
  const bool finite = measure_batch<T>(job, arena);
  for (int c = 0; c < job.count; ++c) write_gain<T>(job, c, finite);

  const int inputs = job.inputs, padded = round_up(inputs, kLanes<T>);
  T *low = arena.zeros<T>(3 * padded), *high = low + padded, *point = high + padded;
  uint32_t hash = 0;
  for (int col = 0; col < inputs; ++col) {
    const Range<T> range(job, col);
    low[col] = range.low, high[col] = range.high;
    hash += batch_hash_term<T>(job, col);
  }
  const uint32_t key = probe_key(job, hash);

  const size_t row_bytes = inputs * (job.dtype == real_dtype(job.dtype) ? sizeof(T) : 2);
  char* row = static_cast<char*>(job.probes);
  for (int source = 0; source < job.n_sources; ++source) {
    for (int index = 0; index < job.n_probes; ++index, row += row_bytes) {
      const Probe probe(job, key, source, index);
      if (job.sources[source] == Source::kBox) {
        for (int first = 0; first < padded; first += kLanes<T>) {
          T values[kLanes<T>];
#pragma omp simd
          for (int j = 0; j < kLanes<T>; ++j)
            values[j] = probe.uniform(first + j, low[first + j], high[first + j]);
          store(point + first, load(values));
        }
        if (job.dtype == real_dtype(job.dtype)) {
          std::memcpy(row, point, row_bytes);
        } else {
          for (int col = 0; col < inputs; ++col) write_element(row, job.dtype, col, point[col]);
        }
        continue;
      }
      std::memcpy(row, static_cast<const char*>(job.x) + probe.row * row_bytes, row_bytes);
      if (job.sources[source] == Source::kRows) continue;
      const int end = probe.moved < 0 ? job.n_features : probe.moved + 1;
      for (int i = std::max(probe.moved, 0); i < end; ++i) {
        const int col = job.features[i];
        write_element(row, job.dtype, col, probe.uniform(col, low[col], high[col]));
      }
    }
  }
}

}  // namespace

template <>
void run(const Context&, const DrawProbes& job) {
  with_real(job.dtype, [&](auto real) { draw_probes<decltype(real)>(job); });
}

template <>
void run(const Context&, const LagrangianTerm& job) {
  perform_alone(job);
}

template <>
void run(const Context&, const RecordPass& job) {
  perform_alone(job);
}

template <>
void run(const Context&, const DualStep& job) {
  perform_alone(job);
}

}  // namespace monofast::MONOFAST_ISA
