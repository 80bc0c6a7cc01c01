// Measures a batch and draws a constraint's probe points from it.
#include <algorithm>

#include "cuda/runtime.h"
#include "cuda/warp.h"
#include "jobs/probes.h"

namespace monofast::cuda {
namespace {

constexpr int kMeasureThreads = 512;
constexpr int kElementsPerSlice = 32 * kMeasureThreads;
constexpr int kDrawWarps = 8;

// Each block finds the minimum and maximum of each column in a slice of rows. Stacked, those
// results form a small batch with the same extent, which a second launch of one block reduces.
struct Measure {
  DrawProbes job;  // `extent` is [slices, 2, inputs]
  int64_t slice_rows;
};

// Writes the extent of `width` columns from `first_column`, and returns whether this thread saw
// only finite values. Threads take the columns in turn, so that they read adjacent elements.
template <class T>
MONOFAST_DEVICE bool measure_columns(const Measure& measure, int first_column, int width,
                                     T* extent) {
  const DrawProbes& job = measure.job;
  const int i = thread_index(), column = first_column + i % width;
  const int depth = kMeasureThreads / width;  // rows that are read at once
  const int64_t start = blockIdx.x * measure.slice_rows;
  const int64_t end = start + measure.slice_rows < job.rows ? start + measure.slice_rows : job.rows;
  T low = INFINITY, high = -INFINITY;
  bool finite = true;
  const auto widen = [&](T other_low, T other_high) {
    low = other_low < low ? other_low : low;
    high = other_high > high ? other_high : high;
  };
#pragma unroll 4
  for (int64_t row = i < depth * width ? start + i / width : end; row < end; row += depth) {
    const T value = read_element<T>(job.x, job.dtype, row * job.inputs + column);
    if (value * 0 == 0) {
      widen(value, value);
    } else {
      finite = false;
    }
  }

  T *lows = reinterpret_cast<T*>(ptx::shared_memory()), *highs = lows + kMeasureThreads;
  for (int left = depth; left > 1;) {  // the upper half hands its values to the lower
    const int kept = (left + 1) / 2;
    if (i >= kept * width && i < left * width) lows[i] = low, highs[i] = high;
    __syncthreads();
    if (i < (left - kept) * width) widen(lows[i + kept * width], highs[i + kept * width]);
    left = kept;
  }
  if (i < width) extent[column] = low, extent[job.inputs + column] = high;
  __syncthreads();
  return finite;
}

template <class T>
__global__ void __launch_bounds__(kMeasureThreads, 1)
    measure_kernel(const __grid_constant__ Measure measure) {
  const DrawProbes& job = measure.job;
  T* extent = static_cast<T*>(job.extent) + int64_t{blockIdx.x} * 2 * job.inputs;
  bool finite = true;
  for (int first = 0; first < job.inputs; first += kMeasureThreads) {
    finite &= measure_columns(measure, first, min(job.inputs - first, kMeasureThreads), extent);
  }
  finite = block_sum<T>(!finite, reinterpret_cast<T*>(ptx::shared_memory())) == 0;
  if (gridDim.x > 1) {
    // The second launch finds this NaN, and so makes every signed width NaN.
    if (!finite && !job.allow_missing && thread_index() == 0) extent[0] = NAN;
    return;
  }
  for (int c = thread_index(); c < job.count; c += kMeasureThreads)
    write_signed_width<T>(job, c, finite);
}

// One warp per probe.
template <class T>
__global__ void __launch_bounds__(kDrawWarps* kWarp)
    draw_kernel(const __grid_constant__ DrawProbes job) {
  const int number = blockIdx.x * kDrawWarps + warp_index(), source = number / job.n_probes;
  if (source >= job.n_sources) return;
  uint32_t hash = 0;
  for (int col = lane_index(); col < job.inputs; col += kWarp) hash += batch_hash_term<T>(job, col);
  const Probe probe(job, probe_key(job, warp_sum(hash)), source, number % job.n_probes);

  const auto write = [&](int col, T value) {
    write_element(job.probes, job.dtype, int64_t{number} * job.inputs + col, value);
  };
  const auto uniform = [&](int col) {
    const Range<T> range(job, col);
    return probe.uniform(col, range.low, range.high);
  };
  for (int col = lane_index(); col < job.inputs; col += kWarp) {
    write(col, job.sources[source] == Source::kBox
                   ? uniform(col)
                   : read_element<T>(job.x, job.dtype, probe.row * job.inputs + col));
  }
  if (job.sources[source] != Source::kMoved) return;
  __syncwarp();  // other lanes wrote the values that these replace
  const int end = probe.moved < 0 ? job.n_features : probe.moved + 1;
  for (int i = max(probe.moved, 0) + lane_index(); i < end; i += kWarp) {
    write(job.features[i], uniform(job.features[i]));
  }
}

template <class T>
void draw_probes(const Context& context, const DrawProbes& job) {
  const auto measure_slices = [&](const DrawProbes& batch, int64_t slice_rows) {
    const Grid grid{ceil_div(batch.rows, slice_rows), kMeasureThreads,
                    2 * kMeasureThreads * sizeof(T)};
    launch(context, measure_kernel<T>, grid, {batch, slice_rows});
  };
  // A slice reduces to two rows, so it must have several more than that.
  const int64_t slice_rows =
      std::max<int64_t>({8, kElementsPerSlice / job.inputs,
                         ceil_div(job.rows, 2 * device_limits(context.device).multiprocessors)});
  DrawProbes last = job;
  if (job.rows > slice_rows) {
    DrawProbes sliced = job;
    last.rows = 2 * ceil_div(job.rows, slice_rows);
    last.dtype = acc_dtype(job.dtype);
    last.x = sliced.extent = context.allocate(last.rows * job.inputs * sizeof(T));
    measure_slices(sliced, slice_rows);
  }
  measure_slices(last, last.rows);
  const int64_t probes = int64_t{job.n_sources} * job.n_probes;
  launch(context, draw_kernel<T>, {ceil_div(probes, kDrawWarps), kDrawWarps * kWarp}, job);
}

}  // namespace
}  // namespace monofast::cuda

template <>
void monofast::run(const Context& context, const DrawProbes& job) {
  if (job.dtype == DType::kFloat64) return cuda::draw_probes<double>(context, job);
  cuda::draw_probes<float>(context, job);
}
