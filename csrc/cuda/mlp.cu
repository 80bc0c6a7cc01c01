// The network's own forward and backward passes, one tile of rows through all layers at a time.
#include "cuda/fits.h"
#include "cuda/sweep.h"

namespace monofast::cuda {
namespace {

struct Mlp {
  TileSpace space;
  Chain chain;
  int64_t rows;
  const void* x;
  void* result;  // y, or the gradient of x (which may be null)
  const void* upstream;
  GradientSums sums;
};

template <class A>
MONOFAST_DEVICE void load_level(const Sweeper<A>& sweeper, const Level& level, const void* array,
                                RowSpan span, RowSpan next) {
  load_tile<A>(sweeper.tile(level), span.of<typename A::T>(array, level.width));
  next.of<typename A::T>(array, level.width).prefetch();
}

template <class A>
MONOFAST_DEVICE void write_product(Tile<typename A::T> in, const Weights& weights, void* array,
                                   RowSpan span) {
  const auto to = span.of<typename A::T>(array, weights.out);
  multiply_tile<A>(in, span.count, weights, [&](const Strip& strip) { strip.write<A>(to); });
}

template <class A>
__global__ void __launch_bounds__(kMaxThreads, 1)
    mlp_forward_kernel(const __grid_constant__ Mlp job) {
  const Sweeper<A> sweeper(job.space);
  const Chain& chain = job.chain;
  const int last = chain.depth - 1;
  for_each_tile(job.rows, job.space.tile_rows, [&](RowSpan span, RowSpan next) {
    load_level(sweeper, chain.levels[0], job.x, span, next);
    sweeper.template activate_hidden<false>(chain, span.count);
    write_product<A>(sweeper.tile(chain.levels[last]), sweeper.up_with_bias(chain, last),
                     job.result, span);
    __syncthreads();
  });
}

template <class A>
__global__ void __launch_bounds__(kMaxThreads, 1)
    mlp_backward_kernel(const __grid_constant__ Mlp job) {
  const Sweeper<A> sweeper(job.space);
  GradientAccumulator<A> sums(job.sums);
  const Chain& chain = job.chain;
  const auto ones = make_ones<A>(sweeper.extra());
  for_each_tile(job.rows, job.space.tile_rows, [&](RowSpan span, RowSpan next) {
    load_level(sweeper, chain.levels[0], job.x, span, next);
    load_level(sweeper, chain.levels[chain.depth], job.upstream, span, next);
    sweeper.template activate_hidden<true>(chain, span.count);
    sweeper.template descend<true>(chain, span.count, sums, 1, ones);
    sums.end_tile();
    if (job.result) {
      write_product<A>(sweeper.tile(chain.levels[1]), sweeper.down(chain, 0), job.result, span);
    }
    __syncthreads();
  });
  sums.end();
}

SharedNeeds backward_needs(const RowLayout& layout) { return layout.needs(0, 0, kOnesBytes); }

Grid plan_grid(const Context& context, DType dtype, const SharedNeeds& needs, Mlp& job) {
  const TilePlan plan = plan_tiles(context, dtype, needs, job.rows);
  job.space.tile_rows = plan.tile_rows;
  return plan.grid(ceil_div(job.rows, plan.tile_rows));
}

void run_forward(const Context& context, const MlpForward& request) {
  const DType dtype = request.network.dtype;
  Mlp job{{}, {}, request.rows, request.x, request.y};
  Packing packing;
  ChainBuilder chain(job.chain, request.network);
  chain.pack_up(packing, 0, job.chain.depth);
  job.space.layout = chain.alternate_levels();
  job.space.layout.mask_words = 0;
  const Grid grid = plan_grid(context, dtype, job.space.layout.needs(), job);

  pack(context, dtype, packing);
  job.space.packed = packing.packed;
  with_arithmetic(dtype, context.allow_tf32, [&](auto arithmetic) {
    launch(context, mlp_forward_kernel<decltype(arithmetic)>, grid, job);
  });
}

void run_backward(const Context& context, const MlpBackward& request) {
  const DType dtype = request.network.dtype;
  Mlp job{{}, {}, request.rows, request.x, request.grad_x, request.upstream};
  Packing packing;
  Gradients gradients;
  ChainBuilder chain(job.chain, request.network);
  chain.pack_up(packing, 0, job.chain.depth - 1);
  chain.pack_down(packing, request.grad_x ? 0 : 1, job.chain.depth);
  chain.add_gradients(gradients, true);
  job.space.layout = chain.keep_all_levels();
  const Grid grid = plan_grid(context, dtype, backward_needs(job.space.layout), job);

  Scratch scratch;
  gradients.reserve(scratch, grid.blocks);
  pack(context, dtype, packing, scratch);
  job.space.packed = packing.packed;
  job.sums = gradients.partial;
  with_arithmetic(dtype, context.allow_tf32, [&](auto arithmetic) {
    launch(context, mlp_backward_kernel<decltype(arithmetic)>, grid, job);
  });
  finish_gradients(context, dtype, gradients);
}

}  // namespace

SharedNeeds mlp_backward_needs(const Network& network) {
  Chain chain;
  return backward_needs(ChainBuilder(chain, network).keep_all_levels());
}

}  // namespace monofast::cuda

template <>
void monofast::run(const Context& context, const MlpForward& job) {
  cuda::run_forward(context, job);
}

template <>
void monofast::run(const Context& context, const MlpBackward& job) {
  cuda::run_backward(context, job);
}
