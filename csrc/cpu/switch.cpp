// The sign switch's forward and backward pass, one slab and then one tile of rows at a time.
#include "cpu/switch_activate.h"
#include "cpu/switch_rows.h"
#include "cpu/switch_slab.h"

namespace monofast::MONOFAST_ISA {
namespace sign_switch {
namespace {

// Allocates `count` features, and zeroed padding that products and transposes may read. The
// features stay uninitialised: on few rows, zeroing them would take longer than computing them.
template <class Feature>
Feature* features(Arena& arena, int count) {
  const int padded = round_up(count, kLanes<float>);
  Feature* data = arena.uninitialised<Feature>(padded);
  std::fill(data + count, data + padded, Feature{});
  return data;
}

template <class T>
T* zeroed(Arena& arena, int count) {
  const int padded = round_up(count, kLanes<float>);
  return static_cast<T*>(std::memset(arena.uninitialised<T>(padded), 0, padded * sizeof(T)));
}

template <class T, class Body>
MONOFAST_INLINE void for_tiles(const Switch& layer, const Slab& slab, Body&& body) {
  for_runs(slab.begin, slab.end, kTileRows<T>,
           [&](int64_t top, int rows) { body(Tile<T>{layer, top, rows}); });
}

// An array in the shape of the weight.
Window like_weight(const Switch& layer, const void* data) {
  return {const_cast<void*>(data), layer.dtype, layer.in, 0, layer.out, 0, layer.in};
}

// The slab's features are outputs.
template <class T>
void forward(const SwitchForward& job, const Slab& slab) {
  const Switch& layer = job.layer;
  Arena arena;
  const Window weight = like_weight(layer, layer.weight).part(slab.left, slab.cols, 0, layer.in);
  const Weights<T> weights(arena, weight, false);
  T* bias = zeroed<T>(arena, slab.cols);
  for (int i = 0; layer.bias && i < slab.cols; ++i) {
    bias[i] = read_element<T>(layer.bias, layer.dtype, slab.left + i);
  }
  const int chunk_size = std::min(kChunk, layer.in);
  auto* x = features<Single<T>>(arena, chunk_size);
  auto* y = features<Single<T>>(arena, slab.cols);
  auto* pairs = features<Pair<T>>(arena, layer.on_output ? slab.cols : chunk_size);

  for_tiles<T>(layer, slab, [&](const Tile<T>& tile) {
    for_runs(0, layer.in, kChunk, [&](int first, int count) {
      const Chunk chunk{first, count, tile.vectors};
      tile.read(layer.x, layer.in, first, count, x);
      if (layer.on_output) return split_product(weights, chunk, x, bias, pairs);
      tile.activate_input(count, x, pairs);
      select_product(weights, chunk, pairs, bias, y);
    });
    if (layer.on_output) tile.activate_output(slab.left, slab.cols, pairs, y);
    tile.write(y, job.y, layer.out, slab.left, slab.cols);
  });
}

// The parameters' gradients, summed over the rows of one slab.
template <class T>
struct Sums {
  Arena arena;
  Chunked<T> weight;       // [out, features] for a switch on the input, else its transpose
  Vec<T>* bias = nullptr;  // per output, still spread over the lanes; only from the first features

  void start(const SwitchBackward& job, const Slab& slab) {
    const Switch& layer = job.layer;
    if (job.grad_weight) {
      weight = layer.on_output ? Chunked<T>(arena, slab.cols, layer.out)
                               : Chunked<T>(arena, layer.out, slab.cols);
      std::fill_n(weight.data, weight.storage(), T{});
    }
    if (job.grad_bias && slab.left == 0) bias = zeroed<Vec<T>>(arena, layer.out);
  }

  void add_bias(int output, const Single<T>& gradient, int vectors) const {
    Vec<T> sum = gradient.rows[0];
    for (int v = 1; v < vectors; ++v) sum += gradient.rows[v];
    bias[output] += sum;
  }

  void add(const Sums& other, int outputs) const {
    for (int64_t i = 0, size = weight.storage(); i < size; i += kLanes<T>) {
      store(weight.data + i, load(weight.data + i) + load(other.weight.data + i));
    }
    for (int i = 0; bias && i < outputs; ++i) bias[i] += other.bias[i];
  }

  void write(const SwitchBackward& job, const Slab& slab) const {
    const Switch& layer = job.layer;
    const Window whole = like_weight(layer, job.grad_weight);
    if (weight.data) weight.write(whole.part(0, layer.out, slab.left, slab.cols), layer.on_output);
    for (int i = 0; bias && i < layer.out; ++i) {
      T sum = 0;
      for (int lane = 0; lane < kLanes<T>; ++lane) sum += bias[i][lane];
      write_element(job.grad_bias, layer.dtype, i, sum);
    }
  }
};

// In backward the slab's features are inputs.
template <class T>
void input_switch_backward(const SwitchBackward& job, const Slab& slab, const Sums<T>& sums) {
  const Switch& layer = job.layer;
  Arena arena;
  const Window weight = like_weight(layer, layer.weight).part(0, layer.out, slab.left, slab.cols);
  const auto weights = job.grad_weight ? Weights<T>(arena, weight, false) : Weights<T>();
  const auto transposed = job.grad_x ? Weights<T>(arena, weight, true) : Weights<T>();
  const T* zeros = zeroed<T>(arena, slab.cols);
  auto* upstream = features<Single<T>>(arena, std::min(kChunk, layer.out));
  auto* x = features<Single<T>>(arena, slab.cols);
  auto* activated = features<Pair<T>>(arena, job.grad_weight ? slab.cols : 0);
  auto* grad_activated = features<Pair<T>>(arena, job.grad_x ? slab.cols : 0);

  for_tiles<T>(layer, slab, [&](const Tile<T>& tile) {
    tile.read(layer.x, layer.in, slab.left, slab.cols, x);
    if (job.grad_weight) tile.activate_input(slab.cols, x, activated);
    for_runs(0, layer.out, kChunk, [&](int first, int count) {
      tile.read(job.upstream, layer.out, first, count, upstream);
      for (int i = 0; sums.bias && i < count; ++i)
        sums.add_bias(first + i, upstream[i], tile.vectors);
      if (job.grad_x) {
        split_product(transposed, {first, count, tile.vectors}, upstream, zeros, grad_activated);
      }
      for_runs(0, job.grad_weight ? slab.cols : 0, kChunk, [&](int input, int inputs) {
        add_weight_gradient(weights, {input, inputs, tile.vectors}, activated + input, first, count,
                            upstream, sums.weight);
      });
    });
    if (!job.grad_x) return;
    tile.input_gradient(slab.cols, grad_activated, x);
    tile.write(x, job.grad_x, layer.in, slab.left, slab.cols);
  });
}

template <class T>
void output_switch_backward(const SwitchBackward& job, const Slab& slab, const Sums<T>& sums) {
  const Switch& layer = job.layer;
  Arena arena;
  const Window weight = like_weight(layer, layer.weight).part(0, layer.out, slab.left, slab.cols);
  const Weights<T> transposed(arena, weight, true);
  const T* zeros = zeroed<T>(arena, slab.cols);
  auto* upstream = features<Single<T>>(arena, std::min(kChunk, layer.out));
  auto* grad_z = features<Pair<T>>(arena, std::min(kChunk, layer.out));
  auto* x = features<Single<T>>(arena, job.grad_weight ? slab.cols : 0);
  auto* grad_x = features<Single<T>>(arena, job.grad_x ? slab.cols : 0);

  for_tiles<T>(layer, slab, [&](const Tile<T>& tile) {
    if (job.grad_weight) tile.read(layer.x, layer.in, slab.left, slab.cols, x);
    for_runs(0, layer.out, kChunk, [&](int first, int count) {
      const Chunk chunk{first, count, tile.vectors};
      tile.read(job.upstream, layer.out, first, count, upstream);
      tile.output_gradient(first, count, upstream, grad_z);
      for (int i = 0; sums.bias && i < 2 * count; ++i) {
        sums.add_bias(first + i / 2, grad_z[i / 2].half[i % 2], tile.vectors);
      }
      if (job.grad_x) select_product(transposed, chunk, grad_z, zeros, grad_x);
      if (job.grad_weight)
        add_weight_gradient(transposed, chunk, grad_z, 0, slab.cols, x, sums.weight);
    });
    if (job.grad_x) tile.write(grad_x, job.grad_x, layer.in, slab.left, slab.cols);
  });
}

// The most bytes that a tile of a slab's features may take, so that it fits in a small L2 cache
// beside the weights.
constexpr int kSlabBytes = 256 << 10;

template <class T>
void forward(const Context& context, const SwitchForward& job) {
  if (has_few_rows<T>(job.layer)) return forward_few_rows<T>(context, job);
  const Slabs<T> slabs(context, job.layer, job.layer.out, kSlabBytes / sizeof(Pair<T>));
  in_parallel(context, job.layer, slabs.count(), [&](int i) { forward<T>(job, slabs[i]); });
}

template <class T>
void backward(const Context& context, const SwitchBackward& job) {
  const Switch& layer = job.layer;
  const Slabs<T> slabs(context, layer, layer.in, kSlabBytes / (2 * sizeof(Pair<T>)));
  const bool alone = slabs.row_parts == 1;  // then a slab's sums are final, and need not be kept
  std::vector<Sums<T>> kept(alone ? 0 : slabs.count());
  in_parallel(context, job.layer, slabs.count(), [&](int i) {
    Sums<T> own;
    Sums<T>& sums = alone ? own : kept[i];
    sums.start(job, slabs[i]);
    (layer.on_output ? output_switch_backward<T> : input_switch_backward<T>)(job, slabs[i], sums);
    if (alone) sums.write(job, slabs[i]);
  });
  if (alone) return;
  in_parallel(context, job.layer, slabs.feature_parts, [&](int part) {
    const int first = part * slabs.row_parts;
    for (int i = 1; i < slabs.row_parts; ++i) kept[first].add(kept[first + i], layer.out);
    kept[first].write(job, slabs[first]);
  });
}

}  // namespace
}  // namespace sign_switch

template <>
void run(const Context& context, const SwitchForward& job) {
  with_acc_type(job.layer.dtype,
                [&](auto acc) { sign_switch::forward<decltype(acc)>(context, job); });
}

template <>
void run(const Context& context, const SwitchBackward& job) {
  with_acc_type(job.layer.dtype,
                [&](auto acc) { sign_switch::backward<decltype(acc)>(context, job); });
}

}  // namespace monofast::MONOFAST_ISA
