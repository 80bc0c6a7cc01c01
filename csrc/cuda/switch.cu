// One sign-switch layer. The side with the activation is a pair of tiles, and the other side is a
// single tile. Every pass either merges the pair into the single tile or forks the single tile into
// the pair.
#include "cuda/fits.h"
#include "cuda/gradient.h"
#include "cuda/plan.h"
#include "cuda/switch_tile.h"
#include "jobs/switch.h"

namespace monofast::cuda {
namespace {

struct Pass {
  Switch layer;
  Activation<float> activation;
  int tile_rows;
  Weights weights;  // transposed for backward
  void* result;     // y, or the gradient of x (which may be null)

  const void* upstream;
  const uint8_t* signs;
  GradientSums sums;
  int grad_weight, grad_bias;  // first blocks among the sums, or -1
};

// A tile of rows on its way through the layer. No method contains a barrier.
template <class A>
class SwitchTile {
  using T = typename A::T;
  using V = Values<A>;
  // One bit per output of a vector: the low half for W+ x + b > 0, the high half for W- x + b > 0.
  using Bits = std::conditional_t<V::kCount == 4, uint8_t, uint16_t>;

 public:
  Tile<T> single;
  TilePair<T> pair;

  MONOFAST_DEVICE SwitchTile(const Pass& pass, RowSpan span) : pass_(pass), span_(span) {
    const Switch& layer = pass.layer;
    single = {reinterpret_cast<T*>(shared_after_staging<A>() + kOnesBytes),
              tile_stride<T>(layer.on_output ? layer.in : layer.out)};
    pair = {{single.at(pass.tile_rows, 0), tile_stride<T>(layer.on_output ? layer.out : layer.in)},
            span.count};
  }

  MONOFAST_DEVICE GlobalRows<T> inputs(const void* array) const {
    return span_.of<T>(array, pass_.layer.in);
  }
  MONOFAST_DEVICE GlobalRows<T> outputs(const void* array) const {
    return span_.of<T>(array, pass_.layer.out);
  }

  // pair = f(x), f(-x). The padding gets f(0), which a product multiplies by zero weights.
  MONOFAST_DEVICE void activate_input() const {
    for_each_vector<T, 1>(span_.count, pass_.layer.in, [&](int row, int column) {
      const ActivatedValues<A> x(pass_.activation, V::read(inputs(pass_.layer.x), row, column));
      V::of([&](int i) { return x.at[i].value; }).store(pair.plus, row, column);
      V::of([&](int i) { return x.at[i].mirror_value; }).store(pair.minus(), row, column);
    });
  }

  // Writes the gradient of x, given those of f(x) and f(-x) in the pair.
  MONOFAST_DEVICE void write_input_gradient() const {
    for_each_vector<T, 1>(span_.count, pass_.layer.in, [&](int row, int column) {
      const ActivatedValues<A> x(pass_.activation, V::read(inputs(pass_.layer.x), row, column));
      const V plus = V::load(pair.plus, row, column), minus = V::load(pair.minus(), row, column);
      V::of([&](int i) {
        return plus.at[i] * x.at[i].derivative - minus.at[i] * x.at[i].mirror_derivative;
      }).write(inputs(pass_.result), row, column);
    });
  }

  // Writes y = f(pair.plus) - f(pair.minus), and saves the derivatives.
  MONOFAST_DEVICE void activate_output() const {
    for_each_vector<T, 1>(span_.count, pass_.layer.out, [&](int row, int column) {
      if (row >= span_.count) return;
      const V z_plus = V::load(pair.plus, row, column),
              z_minus = V::load(pair.minus(), row, column);
      const ActivatedValues<A> plus(pass_.activation, z_plus), minus(pass_.activation, z_minus);
      V::of([&](int i) {
        return plus.at[i].value - minus.at[i].value;
      }).write(outputs(pass_.result), row, column);
      if (!pass_.layer.saved) return;
      if (is_piecewise_linear(pass_.activation.family)) {
        *saved_bits(row, column) = positives(z_plus) | positives(z_minus) << V::kCount;
      } else {
        V::of([&](int i) {
          return plus.at[i].derivative;
        }).write(saved_derivatives(0), row, column);
        V::of([&](int i) {
          return minus.at[i].derivative;
        }).write(saved_derivatives(1), row, column);
      }
    });
  }

  // pair = the gradients of W+ x + b and W- x + b.
  MONOFAST_DEVICE void load_output_gradient() const {
    const Activation<float>& f = pass_.activation;
    for_each_vector<T>(span_.count, pass_.layer.out, [&](int row, int column) {
      const V upstream = V::read(outputs(pass_.upstream), row, column);
      V plus, minus;
      if (is_piecewise_linear(f.family)) {
        const uint32_t bits = row < span_.count ? __ldg(saved_bits(row, column)) : 0;
        const float negative_slope = f.family == Family::kRelu ? 0 : f.negative_slope;
        plus = V::of([&](int i) { return bits >> i & 1 ? 1 : negative_slope; });
        minus = V::of([&](int i) { return bits >> (V::kCount + i) & 1 ? 1 : negative_slope; });
      } else {
        plus = V::read(saved_derivatives(0), row, column);
        minus = V::read(saved_derivatives(1), row, column);
      }
      V::of([&](int i) { return upstream.at[i] * plus.at[i]; }).store(pair.plus, row, column);
      V::of([&](int i) { return -upstream.at[i] * minus.at[i]; }).store(pair.minus(), row, column);
    });
  }

  MONOFAST_DEVICE void add_gradients(const GradientAccumulator<A>& sums, Tile<T> ones) const {
    const Switch& layer = pass_.layer;
    const auto factors = [&](Tile<T> half) {
      return layer.on_output ? Factors<T>{half, single} : Factors<T>{single, half};
    };
    sums.add_by_sign({pass_.grad_weight, layer.out, layer.in}, factors(pair.plus),
                     factors(pair.minus()), pass_.signs, span_.count);
    sums.add({pass_.grad_bias, layer.out, 1}, {factors(pair.plus).left, ones},
             layer.on_output ? pair.stacked_rows() : span_.count);
  }

 private:
  static MONOFAST_DEVICE uint32_t positives(const V& z) {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < V::kCount; ++i) bits |= z.at[i] > 0 ? 1u << i : 0;
    return bits;
  }
  MONOFAST_DEVICE Bits* saved_bits(int row, int column) const {
    const int per_row = blocks_in(pass_.layer.out) * (kBlock / V::kCount);
    return static_cast<Bits*>(pass_.layer.saved) + span_.first * per_row +
           (row * per_row + column / V::kCount);
  }
  MONOFAST_DEVICE GlobalRows<T> saved_derivatives(int half) const {
    const Switch& layer = pass_.layer;
    return outputs(static_cast<T*>(layer.saved) + half * layer.rows * layer.out);
  }

  const Pass& pass_;
  RowSpan span_;
};

// No barrier is needed between tiles: the next tile passes one before it overwrites anything that
// this tile's last step reads.
template <class A>
__global__ void __launch_bounds__(kMaxThreads, 1)
    switch_forward_kernel(const __grid_constant__ Pass pass) {
  const Switch& layer = pass.layer;
  for_each_tile(layer.rows, pass.tile_rows, [&](RowSpan span, RowSpan next) {
    const SwitchTile<A> tile(pass, span);
    SwitchTile<A>(pass, next).inputs(layer.x).prefetch();
    if (layer.on_output) {
      load_tile<A>(tile.single, tile.inputs(layer.x));
      __syncthreads();
      fork_pair<A>(tile.single, pass.weights, tile.pair);
      __syncthreads();
      tile.activate_output();
    } else {
      tile.activate_input();
      __syncthreads();
      merge_pair<A>(tile.pair, pass.weights, tile.single);
      __syncthreads();
      write_tile(tile.single, tile.outputs(pass.result));
    }
  });
}

template <class A>
__global__ void __launch_bounds__(kMaxThreads, 1)
    switch_backward_kernel(const __grid_constant__ Pass pass) {
  const Switch& layer = pass.layer;
  GradientAccumulator<A> sums(pass.sums);
  const auto ones = make_ones<A>(shared_after_staging<A>());
  for_each_tile(layer.rows, pass.tile_rows, [&](RowSpan span, RowSpan next) {
    const SwitchTile<A> tile(pass, span), coming(pass, next);
    coming.inputs(layer.x).prefetch();
    coming.outputs(pass.upstream).prefetch();
    load_tile<A>(tile.single, layer.on_output ? tile.inputs(layer.x) : tile.outputs(pass.upstream));
    layer.on_output ? tile.load_output_gradient() : tile.activate_input();
    __syncthreads();
    tile.add_gradients(sums, ones);
    sums.end_tile();
    __syncthreads();
    if (!pass.result) return;
    if (layer.on_output) {
      merge_pair<A>(tile.pair, pass.weights, tile.single);
      __syncthreads();
      write_tile(tile.single, tile.inputs(pass.result));
    } else {
      fork_pair<A>(tile.single, pass.weights, tile.pair);
      __syncthreads();
      tile.write_input_gradient();
    }
    __syncthreads();
  });
  sums.end();
}

Grid plan_grid(const Context& context, Pass& pass) {
  const Switch& layer = pass.layer;
  const SharedNeeds needs = switch_needs(layer.dtype, layer.in, layer.out, layer.on_output);
  const TilePlan plan = plan_tiles(context, layer.dtype, needs, layer.rows);
  pass.activation = layer.activation.as<float>();
  pass.tile_rows = plan.tile_rows;
  return plan.grid(ceil_div(layer.rows, plan.tile_rows));
}

void run_forward(const Context& context, const SwitchForward& job) {
  const Switch& layer = job.layer;
  Pass pass{layer};
  const Grid grid = plan_grid(context, pass);
  Packing packing;
  packing.weights.add(Matrix::whole(layer.weight, layer.out, layer.in));
  packing.biases.add(Matrix::whole(layer.bias, layer.out, 1));

  pack(context, layer.dtype, packing);
  pass.weights = {packing.packed.weights, layer.in, layer.out};
  if (layer.bias) pass.weights.bias = packing.packed.biases;
  pass.result = job.y;
  with_arithmetic(layer.dtype, context.allow_tf32, [&](auto arithmetic) {
    launch(context, switch_forward_kernel<decltype(arithmetic)>, grid, pass);
  });
}

void run_backward(const Context& context, const SwitchBackward& job) {
  const Switch& layer = job.layer;
  Pass pass{layer};
  const Grid grid = plan_grid(context, pass);
  const Matrix weight = Matrix::whole(layer.weight, layer.out, layer.in);
  Packing packing;
  if (job.grad_x) packing.weights.add(weight.transpose());
  if (job.grad_weight) packing.signed_matrix = weight;
  Gradients gradients;
  pass.grad_weight = gradients.results.add(Matrix::whole(job.grad_weight, layer.out, layer.in));
  pass.grad_bias = gradients.results.add(Matrix::whole(job.grad_bias, layer.out, 1));

  Scratch scratch;
  gradients.reserve(scratch, grid.blocks);
  pack(context, layer.dtype, packing, scratch);
  pass.weights = {packing.packed.weights, layer.out, layer.in};
  pass.result = job.grad_x;
  pass.upstream = job.upstream;
  pass.signs = reinterpret_cast<const uint8_t*>(packing.signs);
  pass.sums = gradients.partial;
  with_arithmetic(layer.dtype, context.allow_tf32, [&](auto arithmetic) {
    launch(context, switch_backward_kernel<decltype(arithmetic)>, grid, pass);
  });
  finish_gradients(context, layer.dtype, gradients);
}

}  // namespace

SharedNeeds switch_needs(DType dtype, int in, int out, bool on_output) {
  const int per_row = tile_row_bytes(dtype, in) + tile_row_bytes(dtype, out) +
                      tile_row_bytes(dtype, on_output ? out : in);
  return {std::max(in, out), per_row, 0, kOnesBytes};
}

}  // namespace monofast::cuda

template <>
void monofast::run(const Context& context, const SwitchForward& job) {
  cuda::run_forward(context, job);
}

template <>
void monofast::run(const Context& context, const SwitchBackward& job) {
  cuda::run_backward(context, job);
}
