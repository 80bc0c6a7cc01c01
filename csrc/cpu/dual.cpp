// Drawing probes, the Lagrangian term and the dual step. These jobs are so small that one thread
// finishes them before an OpenMP team could start.
#include "jobs/dual.h"
#include "cpu/shuffle.h"
#include "cpu/wide.h"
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
  with_acc_type(job.acc, [&](auto acc) { perform<decltype(acc)>(job, Alone{}); });
}

// Writes each column's minimum and maximum, and returns whether the whole batch is finite.
template <class T>
bool measure_batch(const DrawProbes& job, Arena& arena) {
  const int inputs = job.inputs;
  const auto tile =
      Matrix<T>::uninitialised(arena, job.dtype == acc_dtype(job.dtype) ? 0 : kBlock, inputs);
  const auto extent = Matrix<T>::uninitialised(arena, 2, inputs);
  Flags<T> bad{};
  for_runs(int64_t{0}, job.rows, kBlock, [&](int64_t first, int count) {
    const auto rows = Wide<T>::read(Array::of(job.x, job.dtype, count, inputs, first), tile, true);
    for_runs(0, inputs, kLanes<T>, [&](int col, int cols) {
      const T* values = rows.at(0, col);
      Vec<T> low = first ? load(extent.at(0, col)) : Vec<T>{} + T(INFINITY);
      Vec<T> high = first ? load(extent.at(1, col)) : -low;
      for (int r = 0; r < count; ++r, values += rows.row_stride) {
        const Vec<T> value = cols == kLanes<T> ? load(values) : load_first(values, cols);
        const Vec<T> zero = value - value, finite = value + zero;  // NaN in place of an infinity
        low = finite < low ? finite : low;
        high = finite > high ? finite : high;
        bad |= (Flags<T>)zero;
      }
      store(extent.at(0, col), low);
      store(extent.at(1, col), high);
    });
  });
  write_rows(extent, Array::of(job.extent, acc_dtype(job.dtype), 2, inputs), 0, 2);
  return positive_or_nan<T>((Vec<T>)bad) == 0;
}

// Draws a point uniformly between `low` and `high`. Writes whole vectors.
template <class T>
MONOFAST_INLINE void draw_in_box(const Probe& probe, int cols, const T* __restrict low,
                                 const T* __restrict high, T* __restrict point) {
  for (int first = 0; first < cols; first += kLanes<T>) {
#pragma omp simd
    for (int j = 0; j < kLanes<T>; ++j) {
      point[first + j] = probe.uniform(first + j, low[first + j], high[first + j]);
    }
  }
}

// Takes the job by value, so that the compiler knows that writing a probe cannot change it.
template <class T>
void draw_probes(const DrawProbes job) {
  Arena arena;
  const bool finite = measure_batch<T>(job, arena);
  for (int c = 0; c < job.count; ++c) write_signed_width<T>(job, c, finite);

  const int inputs = job.inputs, padded = round_up(inputs, kLanes<T>);
  T *low = arena.zeros<T>(3 * padded), *high = low + padded, *point = high + padded;
  uint32_t hash = 0;
  for (int col = 0; col < inputs; ++col) {
    const Range<T> range(job, col);
    low[col] = range.low, high[col] = range.high;
    hash += batch_hash_term<T>(job, col);
  }
  const uint32_t key = probe_key(job, hash);

  const size_t row_bytes = size_t{1} * inputs * size_of(job.dtype);
  char* row = static_cast<char*>(job.probes);
  for (int source = 0; source < job.n_sources; ++source) {
    const auto each_probe = [&](auto&& body) {
      for (int i = 0; i < job.n_probes; ++i, row += row_bytes)
        body(Probe(job, key, source, i), job.n_probes - i);
    };
    const auto copy_row = [&](const Probe& probe, int) {
      std::memcpy(row, static_cast<const char*>(job.x) + probe.row * row_bytes, row_bytes);
    };
    if (job.sources[source] == Source::kRows) {
      each_probe(copy_row);
    } else if (job.sources[source] == Source::kMoved) {
      each_probe([&](const Probe& probe, int left) {
        copy_row(probe, left);
        const int end = probe.moved < 0 ? job.n_features : probe.moved + 1;
        for (int i = std::max(probe.moved, 0); i < end; ++i) {
          const int col = job.features[i];
          write_element(row, job.dtype, col, probe.uniform(col, low[col], high[col]));
        }
      });
    } else {
      each_probe([&](const Probe& probe, int left) {
        // Draw straight into the result if later probes will overwrite the padding.
        const bool in_place = job.dtype == acc_dtype(job.dtype) && int64_t{left} * inputs >= padded;
        draw_in_box(probe, inputs, low, high, in_place ? reinterpret_cast<T*>(row) : point);
        for (int col = 0; !in_place && col < inputs; ++col)
          write_element(row, job.dtype, col, point[col]);
      });
    }
  }
}

}  // namespace

template <>
void run(const Context&, const DrawProbes& job) {
  with_acc_type(job.dtype, [&](auto acc) { draw_probes<decltype(acc)>(job); });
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
