// The weight gradients of the partials and of the hinge.
//
// With its masks fixed, a row's Jacobian is a linear network applied to one unit vector per start.
// So each (row, start) pair is an example for ordinary backpropagation, seeded with the gradient
// of its partials. Blocks scan the pairs, queue those whose seed is not zero, and work on full
// tiles.
#include "cuda/fits.h"
#include "cuda/sweep.h"

namespace monofast::cuda {
namespace {

struct Backward {
  TileSpace space;
  Chain chain;
  GradientSums sums;
  PartialIndex index;
  int64_t rows, group_rows;
  int scan_rows;  // scanned at once, at most one per thread
  const uint16_t* masks;
  const void* upstream;
  Constraints constraints;  // `constraint_of_partial` is null for the partials
  float per_row;            // 1 / group_rows
};

struct alignas(16) Pair {
  int64_t row;
  int start;
  float largest_seed;
};

template <class A>
class Seeds {
 public:
  MONOFAST_DEVICE Seeds(const Backward& job, int64_t row, int start)
      : job_(job), row_(row), start_(start), group_(row / job.group_rows) {}

  MONOFAST_DEVICE float operator()(int end) const {
    const Constraints& constraints = job_.constraints;
    const int partial = job_.index(start_, end);
    if (!constraints.constraint_of_partial) {
      const auto* upstream = static_cast<const typename A::T*>(job_.upstream);
      return A::widen(__ldg(upstream + row_ * job_.index.per_row + partial));
    }
    const int constraint = __ldg(constraints.constraint_of_partial + partial);
    if (constraint < 0 || !__ldg(constraints.active + row_ * constraints.count + constraint))
      return 0;
    const float* upstream = static_cast<const float*>(job_.upstream) + group_ * constraints.count;
    const float signed_width =
        __ldg(static_cast<const float*>(constraints.signed_width) + constraint);
    return -(__ldg(upstream + constraint) * job_.per_row) * signed_width;
  }

 private:
  const Backward& job_;
  int64_t row_;
  int start_;
  int64_t group_;
};

// Appends the pairs of one scan that have a seed, in order, and returns how many there are.
template <class A>
MONOFAST_DEVICE int enqueue(const Backward& job, int64_t scan, Pair* tail, int* warp_counts) {
  const int n_starts = job.chain.levels[0].width, n_ends = job.chain.levels[job.chain.depth].width;
  Pair pair{scan / n_starts * job.scan_rows + thread_index(), static_cast<int>(scan % n_starts), 0};
  bool seeded = false;
  if (thread_index() < job.scan_rows && pair.row < job.rows) {
    const Seeds<A> seeds(job, pair.row, pair.start);
#pragma unroll 4
    for (int end = 0; end < n_ends; ++end) {
      const float seed = seeds(end);
      seeded |= seed != 0;
      pair.largest_seed = fmaxf(pair.largest_seed, fabsf(seed));
    }
  }
  const unsigned votes = __ballot_sync(kAllLanes, seeded);
  if (lane_index() == 0) warp_counts[warp_index()] = __popc(votes);
  __syncthreads();
  const int count = lane_index() < warp_count() ? warp_counts[lane_index()] : 0;
  const int earlier = warp_sum(lane_index() < warp_index() ? count : 0);
  if (seeded) tail[earlier + __popc(votes & ((1u << lane_index()) - 1))] = pair;
  __syncthreads();
  return warp_sum(count);
}

// A power of two near the tile's largest seed. Seeds are divided by it and gradients multiplied,
// so that float16 loses neither a mean over a million rows nor a scaled loss.
MONOFAST_DEVICE float seed_scale(const Pair* pairs, int count) {
  float largest = 0;
  for (int i = lane_index(); i < count; i += kWarp) largest = fmaxf(largest, pairs[i].largest_seed);
  largest = warp_reduce(largest, [](float a, float b) { return fmaxf(a, b); });
  return __uint_as_float(__float_as_uint(fminf(fmaxf(largest, 1e-37f), 1e37f)) & 0x7f800000);
}

// Fills the first level with unit vectors, the last with seeds, and the masks.
template <class A>
MONOFAST_DEVICE void load_pairs(const Backward& job, const Sweeper<A>& sweeper, const Pair* pairs,
                                int count, float seed_factor) {
  using T = typename A::T;
  const Level &starts = job.chain.levels[0], &ends = job.chain.levels[job.chain.depth];
  sweeper.load_masks(
      count, [&](int word, int i) { return __ldg(job.masks + word * job.rows + pairs[i].row); });
  for_each_vector<T>(count, starts.width, [&](int i, int column) {
    const int start = i < count ? pairs[i].start : -1;
    T values[kPerVector<T>];
#pragma unroll
    for (int c = 0; c < kPerVector<T>; ++c) values[c] = column + c == start ? A::narrow(1) : T{0};
    store_vector<A>(sweeper.tile(starts).at(i, column), values);
  });
  for_each_vector<T>(count, ends.width, [&](int i, int column) {
    T values[kPerVector<T>] = {};
    if (i < count && column < ends.width) {
      const Seeds<A> seeds(job, pairs[i].row, pairs[i].start);
#pragma unroll
      for (int c = 0; c < kPerVector<T>; ++c) {
        if (column + c < ends.width) values[c] = A::narrow(seeds(column + c) * seed_factor);
      }
    }
    store_vector<A>(sweeper.tile(ends).at(i, column), values);
  });
}

template <class A>
__global__ void __launch_bounds__(kMaxThreads, 1)
    jacobian_backward_kernel(const __grid_constant__ Backward job) {
  const Sweeper<A> sweeper(job.space);
  GradientAccumulator<A> sums(job.sums);
  const Chain& chain = job.chain;
  const int tile_rows = job.space.tile_rows;
  Pair* queue = reinterpret_cast<Pair*>(sweeper.extra());
  int* warp_counts = reinterpret_cast<int*>(queue + tile_rows + thread_count());
  const int64_t scans = ceil_div(job.rows, job.scan_rows) * chain.levels[0].width;

  int queued = 0;
  for (int64_t scan = blockIdx.x;;) {
    for (; queued < tile_rows && scan < scans; scan += gridDim.x) {
      queued += enqueue<A>(job, scan, queue + queued, warp_counts);
    }
    if (queued == 0) break;
    const int count = min(queued, tile_rows);
    queued -= count;
    const float scale = A::kNarrowRange ? seed_scale(queue + queued, count) : 1;
    load_pairs(job, sweeper, queue + queued, count, 1 / scale);
    __syncthreads();
    for (int i = 0; i + 1 < chain.depth; ++i) {
      sweeper.masked_step(chain.levels[i], chain.levels[i + 1], count, sweeper.up(chain, i));
    }
    sweeper.template descend<false>(chain, count, sums, scale);
    sums.end_tile();
    __syncthreads();
  }
  sums.end();
}

SharedNeeds describe(Backward& job, Packing& packing, Gradients& gradients,
                     const Jacobian& jacobian) {
  ChainBuilder chain(job.chain, jacobian);
  chain.pack_up(packing, 0, job.chain.depth - 1);
  chain.pack_down(packing, 1, job.chain.depth);
  chain.add_gradients(gradients, false);
  job.index = chain.partial_index();
  job.space.layout = chain.keep_all_levels();
  return job.space.layout.needs(sizeof(Pair), sizeof(Pair), kMaxThreads / kWarp * sizeof(int));
}

// The caller has filled in `job.upstream` and, for the hinge, `job.constraints`.
void run_backward(const Context& context, const Jacobian& jacobian, Backward& job, int groups) {
  const Network& network = jacobian.network;
  Packing packing;
  Gradients gradients;
  const SharedNeeds needs = describe(job, packing, gradients, jacobian);
  const int n_starts = job.chain.levels[0].width;
  const int64_t pairs = jacobian.rows * n_starts;
  const TilePlan plan = plan_tiles(context, network.dtype, needs, pairs);
  // Long scans make fewer trips to memory; short ones spread a small batch evenly over the blocks.
  const bool long_scans = pairs >= int64_t{4} * plan.resident_blocks * plan.threads;
  job.scan_rows = long_scans ? plan.threads : std::min(plan.threads, plan.tile_rows);
  const Grid grid = plan.grid(ceil_div(jacobian.rows, plan.tile_rows) * n_starts);
  job.rows = jacobian.rows;
  job.group_rows = jacobian.rows / groups;
  job.per_row = static_cast<float>(1.0 / job.group_rows);
  job.masks = reinterpret_cast<const uint16_t*>(jacobian.masks);
  job.space.tile_rows = plan.tile_rows;

  // Biases and the first layer's other columns affect the partials only through the masks, so their
  // gradients are zero.
  for (const Layer& layer : network.layers) packing.clear(layer.grad_bias, layer.out);
  packing.clear(network.layers[0].grad_weight, network.layers[0].out * network.inputs());

  Scratch scratch;
  gradients.reserve(scratch, grid.blocks);
  pack(context, network.dtype, packing, scratch);
  job.space.packed = packing.packed;
  job.sums = gradients.partial;
  with_arithmetic(network.dtype, context.allow_tf32, [&](auto arithmetic) {
    launch(context, jacobian_backward_kernel<decltype(arithmetic)>, grid, job);
  });
  finish_gradients(context, network.dtype, gradients);
}

}  // namespace

SharedNeeds jacobian_backward_needs(const Jacobian& jacobian) {
  Backward job{};
  Packing packing;
  Gradients gradients;
  return describe(job, packing, gradients, jacobian);
}

}  // namespace monofast::cuda

template <>
void monofast::run(const Context& context, const PartialsBackward& job) {
  cuda::Backward backward{};
  backward.upstream = job.upstream;
  cuda::run_backward(context, job.jacobian, backward, 1);
}

template <>
void monofast::run(const Context& context, const HingeBackward& job) {
  cuda::Backward backward{};
  backward.upstream = job.upstream;
  backward.constraints = job.constraints;
  cuda::run_backward(context, job.jacobian, backward, job.constraints.groups);
}
