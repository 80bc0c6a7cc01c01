// The partials and the hinge. A tile of rows goes through the network to find its masks, and then
// along the Jacobian's chain once per start, without leaving shared memory.
#include "cuda/fits.h"
#include "cuda/sweep.h"

namespace monofast::cuda {
namespace {

// Each run of 32 rows in a block's tile adds to a part of its own, so the order of every sum is
// fixed.
struct HingePart {
  float hinge, active_rows, violating_rows;
};

struct HingeSums {
  HingePart* parts;  // [groups][count][parts_per_group]
  int parts_per_group;
  int64_t group_rows;
  float *hinge, *rates;
};

struct Forward {
  TileSpace space;
  Chain network, jacobian;
  int first_link;  // of `jacobian`, among the packed biases
  PartialIndex index;
  int64_t rows, group_rows;
  int blocks_per_group;  // no tile spans two groups
  const void* x;
  uint16_t* masks;  // [mask_words][rows]
  float* y;
  void* partials;  // null for the hinge
  Constraints constraints;
  const float* t;
  HingeSums sums;
};

struct TileRows : RowSpan {
  int group;
  // A row is poisoned if its input or output is not finite, and then its entry equals `stamp`. Each
  // tile takes a new stamp, so the entries never need clearing.
  int* stamps;
  int stamp;

  MONOFAST_DEVICE void check(int row, float value) const {
    if (!is_finite(value)) stamps[row] = stamp;
  }
  MONOFAST_DEVICE bool poisoned(int row) const { return stamps[row] == stamp; }
};

MONOFAST_DEVICE HingePart* parts_of(const Forward& job, int group, int constraint) {
  const int first = blockIdx.x % job.blocks_per_group * (job.space.tile_rows / kWarpRows);
  const int64_t multiplier = int64_t{group} * job.constraints.count + constraint;
  return job.sums.parts + multiplier * job.sums.parts_per_group + first;
}

MONOFAST_DEVICE void finish_outputs(const Forward& job, const TileRows& rows, const Strip& strip) {
  Strip::for_each([&](int r, int c) { rows.check(strip.row(r), strip.at(r, c)); });
  const int outputs = job.network.levels[job.network.depth].width;
  if (job.y) strip.write<Float32>(rows.of<float>(job.y, outputs));
}

template <class A>
MONOFAST_DEVICE void write_partials(const Forward& job, const TileRows& rows, int start, int n_ends,
                                    const Strip& strip) {
  auto* partials = static_cast<typename A::T*>(job.partials) + rows.first * job.index.per_row;
  Strip::for_each([&](int r, int c) {
    if (strip.row(r) >= rows.count || strip.column(c) >= n_ends) return;
    partials[int64_t{strip.row(r)} * job.index.per_row + job.index(start, strip.column(c))] =
        A::narrow(strip.at(r, c));
  });
}

MONOFAST_DEVICE void add_hinges(const Forward& job, const TileRows& rows, int start, int n_ends,
                                const Strip& strip) {
  const Constraints& constraints = job.constraints;
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    if (strip.first_column + Strip::column_offset(c) >= n_ends) break;  // in the whole warp
    const int end = strip.column(c);
    const int constraint =
        end < n_ends ? __ldg(constraints.constraint_of_partial + job.index(start, end)) : -1;
    float sum = 0, active_rows = 0, violating_rows = 0;
    if (constraint >= 0) {
      const float signed_width =
          __ldg(static_cast<const float*>(constraints.signed_width) + constraint);
      const float t = __ldg(job.t + int64_t{rows.group} * constraints.count + constraint);
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        if (strip.row(r) >= rows.count) break;
        const float hinge =
            is_finite(strip.at(r, c)) ? t - signed_width * strip.at(r, c) : not_a_number();
        const bool active = !(hinge <= 0);
        if (active)
          sum += hinge, active_rows += 1, violating_rows += signed_width * strip.at(r, c) < 0;
        if (constraints.active) {
          constraints.active[(rows.first + strip.row(r)) * constraints.count + constraint] = active;
        }
      }
    }
    sum = warp_sum<4>(sum);
    active_rows = warp_sum<4>(active_rows);
    violating_rows = warp_sum<4>(violating_rows);
    if (strip.lane.quad() == 0 && active_rows > 0) {
      // Barriers already order the additions to a part. Atomics only avoid waiting for a load.
      HingePart* part = parts_of(job, rows.group, constraint) + strip.first_row / kWarpRows;
      atomicAdd(&part->hinge, sum);
      atomicAdd(&part->active_rows, active_rows);
      atomicAdd(&part->violating_rows, violating_rows);
    }
  }
}

template <class A>
MONOFAST_DEVICE void sweep_from(const Forward& job, const Sweeper<A>& sweeper, const TileRows& rows,
                                int start) {
  const Chain& chain = job.jacobian;
  const int last = chain.depth - 1;
  sweeper.masked_unit_step(chain, job.first_link, start, rows.count);
  for (int i = 1; i < last; ++i) {
    sweeper.masked_step(chain.levels[i], chain.levels[i + 1], rows.count, sweeper.up(chain, i));
  }
  const Weights weights = sweeper.up(chain, last);
  multiply_tile<A>(sweeper.tile(chain.levels[last]), rows.count, weights, [&](const Strip& strip) {
    Strip::for_each([&](int r, int c) {
      if (rows.poisoned(strip.row(r))) strip.at(r, c) = not_a_number();
    });
    if (job.partials) {
      write_partials<A>(job, rows, start, weights.out, strip);
    } else {
      add_hinges(job, rows, start, weights.out, strip);
    }
  });
  __syncthreads();
}

template <class A>
__global__ void __launch_bounds__(kMaxThreads, 1)
    jacobian_forward_kernel(const __grid_constant__ Forward job) {
  using T = typename A::T;
  const Sweeper<A> sweeper(job.space);
  const Chain& network = job.network;
  const int tile_rows = job.space.tile_rows, inputs = network.levels[0].width;
  TileRows rows{};
  rows.group = blockIdx.x / job.blocks_per_group;
  rows.stamps = reinterpret_cast<int*>(sweeper.extra());
  for (int row = thread_index(); row < tile_rows; row += thread_count()) rows.stamps[row] = 0;
  for (int constraint = thread_index(); constraint < job.constraints.count;
       constraint += thread_count()) {
    HingePart* parts = parts_of(job, rows.group, constraint);
    for (int i = 0; i < tile_rows / kWarpRows; ++i) parts[i] = {0, 0, 0};
  }
  __syncthreads();

  const int64_t begin_row = rows.group * job.group_rows, end_row = begin_row + job.group_rows;
  const int stride = job.blocks_per_group * tile_rows;
  for (int64_t first = begin_row + blockIdx.x % job.blocks_per_group * tile_rows; first < end_row;
       first += stride) {
    static_cast<RowSpan&>(rows) = RowSpan::from(first, end_row, tile_rows);
    ++rows.stamp;
    load_tile<A>(sweeper.tile(network.levels[0]), rows.of<T>(job.x, inputs),
                 [&](int row, float value) { rows.check(row, value); });
    RowSpan::from(first + stride, end_row, tile_rows).of<T>(job.x, inputs).prefetch();
    sweeper.template activate_hidden<true>(network, rows.count);
    if (job.masks) {
      sweeper.save_masks(rows.count, [&](int word, int row, uint16_t bits) {
        job.masks[word * job.rows + rows.first + row] = bits;
      });
    }
    const int last = network.depth - 1;
    multiply_tile<A>(sweeper.tile(network.levels[last]), rows.count,
                     sweeper.up_with_bias(network, last),
                     [&](const Strip& strip) { finish_outputs(job, rows, strip); });
    __syncthreads();
    for (int start = 0; start < job.jacobian.levels[0].width; ++start) {
      sweep_from(job, sweeper, rows, start);
    }
  }
}

constexpr int kFinishThreads = 256;
constexpr int kFinishWarps = kFinishThreads / kWarp;

// One block per group and constraint.
__global__ void __launch_bounds__(kFinishThreads)
    finish_hinge_kernel(const __grid_constant__ HingeSums sums) {
  double hinge = 0, active_rows = 0, violating_rows = 0;
  for (int i = thread_index(); i < sums.parts_per_group; i += kFinishThreads) {
    const HingePart part = sums.parts[int64_t{blockIdx.x} * sums.parts_per_group + i];
    hinge += part.hinge, active_rows += part.active_rows, violating_rows += part.violating_rows;
  }
  double* per_warp = reinterpret_cast<double*>(ptx::shared_memory());
  hinge = block_sum(hinge, per_warp);
  active_rows = block_sum(active_rows, per_warp);
  violating_rows = block_sum(violating_rows, per_warp);
  if (thread_index() != 0) return;
  sums.hinge[blockIdx.x] = static_cast<float>(hinge / sums.group_rows);
  if (!sums.rates) return;
  sums.rates[blockIdx.x] = static_cast<float>(active_rows / sums.group_rows);
  sums.rates[gridDim.x + blockIdx.x] = static_cast<float>(violating_rows / sums.group_rows);
}

SharedNeeds describe(Forward& job, Packing& packing, const Jacobian& jacobian) {
  ChainBuilder network(job.network, jacobian.network), chain(job.jacobian, jacobian);
  network.pack_up(packing, 0, job.network.depth);
  chain.pack_up(packing, 1, job.jacobian.depth);
  job.first_link = packing.biases.add(chain.weight(0));
  job.index = chain.partial_index();
  job.space.layout = network.alternate_levels(&chain);
  return job.space.layout.needs(sizeof(int));
}

// `job` arrives with its inputs and results filled in.
void run_forward(const Context& context, const Jacobian& jacobian, Forward& job, int groups) {
  const DType dtype = jacobian.network.dtype;
  Packing packing;
  const TilePlan plan = plan_tiles(context, dtype, describe(job, packing, jacobian), jacobian.rows);
  Grid grid = plan.grid(plan.resident_blocks);
  job.rows = jacobian.rows;
  job.masks = reinterpret_cast<uint16_t*>(jacobian.masks);
  job.space.tile_rows = plan.tile_rows;
  job.group_rows = job.sums.group_rows = jacobian.rows / groups;
  job.blocks_per_group = static_cast<int>(
      std::clamp<int64_t>(grid.blocks / groups, 1, ceil_div(job.group_rows, plan.tile_rows)));
  grid.blocks = int64_t{groups} * job.blocks_per_group;
  job.sums.parts_per_group = job.blocks_per_group * (plan.tile_rows / kWarpRows);
  const int64_t n_multipliers = int64_t{groups} * job.constraints.count;

  Scratch scratch;
  scratch.reserve(job.sums.parts, n_multipliers * job.sums.parts_per_group);
  pack(context, dtype, packing, scratch);
  job.space.packed = packing.packed;
  with_arithmetic(dtype, context.allow_tf32, [&](auto arithmetic) {
    launch(context, jacobian_forward_kernel<decltype(arithmetic)>, grid, job);
  });
  launch(context, finish_hinge_kernel,
         {n_multipliers, kFinishThreads, kFinishWarps * sizeof(double)}, job.sums);
}

}  // namespace

SharedNeeds jacobian_forward_needs(const Jacobian& jacobian) {
  Forward job{};
  Packing packing;
  return describe(job, packing, jacobian);
}

}  // namespace monofast::cuda

template <>
void monofast::run(const Context& context, const PartialsForward& job) {
  cuda::Forward forward{};
  forward.x = job.x;
  forward.partials = job.partials;
  cuda::run_forward(context, job.jacobian, forward, 1);
}

template <>
void monofast::run(const Context& context, const HingeForward& job) {
  cuda::Forward forward{};
  forward.x = job.x;
  forward.y = static_cast<float*>(job.y);
  forward.constraints = job.constraints;
  forward.t = static_cast<const float*>(job.t);
  forward.sums.hinge = static_cast<float*>(job.hinge);
  forward.sums.rates = static_cast<float*>(job.rates);
  cuda::run_forward(context, job.jacobian, forward, job.constraints.groups);
}
