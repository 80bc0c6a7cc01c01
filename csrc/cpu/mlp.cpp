// A network's own forward and backward pass, one tile of rows at a time.
#include "cpu/forward.h"

namespace monofast::MONOFAST_ISA {
namespace {

template <class Layout>
void mlp_forward(const Context& context, const MlpForward& job) {
  const Network& network = job.network;
  const int depth = static_cast<int>(network.layers.size());
  Arena shared;
  const PackedNetwork<Layout> packed(context, shared, network);
  const Tasks tasks = Tasks::balanced(context, job.rows, pass_cost(network)).in_steps_of(kBlock);
  tasks.run(context, [&](int, int64_t begin, int64_t end) {
    Arena arena;
    const int capacity = tile_rows<Layout>(network, end - begin);
    ForwardTile<Layout> tile(arena, packed, capacity);
    for_runs(begin, end, capacity, [&](int64_t first, int rows) {
      tile.run(job.x, first, rows, depth, true);
      Layout::write(tile.values(depth),
                    Array::of(job.y, network.dtype, rows, network.outputs(), first));
    });
  });
}

template <class T>
struct LayerSums {
  Matrix<T> weight, bias;
};

template <class Layout>
void mlp_backward(const Context& context, const MlpBackward& job) {
  using T = typename Layout::Acc;
  const Network& network = job.network;
  const auto& layers = network.layers;
  const int depth = static_cast<int>(layers.size());
  Arena shared;
  const PackedNetwork<Layout> packed(context, shared, network);
  auto* weights = shared.zeros<typename Layout::Weights>(depth);
  for (int l = job.grad_x ? 0 : 1; l < depth; ++l) {
    weights[l] = Layout::weights(context, shared, weight_array(layers[l].weight, network, l));
  }

  const int64_t size = weight_count(network);
  const Tasks tasks =
      gradient_tasks(context, job.rows, 3 * pass_cost(network), size).in_steps_of(kBlock);
  std::vector<Arena> results(tasks.count);
  std::vector<LayerSums<T>> all_sums(int64_t{tasks.count} * depth);
  tasks.run(context, [&](int task, int64_t begin, int64_t end) {
    LayerSums<T>* sums = &all_sums[int64_t{task} * depth];
    Arena arena;
    const int capacity = tile_rows<Layout>(network, end - begin);
    ForwardTile<Layout> tile(arena, packed, capacity);
    for (int l = 0; l < depth; ++l) {
      const Layer& layer = layers[l];
      if (layer.grad_weight) sums[l].weight = Matrix<T>::zeros(results[task], layer.out, layer.in);
      if (layer.grad_bias) sums[l].bias = Matrix<T>::zeros(results[task], 1, layer.out);
    }

    for_runs(begin, end, capacity, [&](int64_t first, int rows) {
      // A thin first layer reads x too few times to repay a copy, so it reads x in place. Its
      // vector loads then run on into later rows, which serve as the padding.
      const bool in_place = !job.grad_x && is_thin<T>(layers[0].in, layers[0].out) &&
                            first + rows + kLanes<T> <= job.rows;
      tile.run(job.x, first, rows, depth - 1, in_place);
      // Backpropagation overwrites each activation with its gradient once it has been used.
      Layout::read(Array::of(job.upstream, network.dtype, rows, network.outputs(), first),
                   tile.values(depth), false);
      for (int l = depth - 1; l >= 0; --l) {
        const auto above = tile.values(l + 1), below = tile.values(l);
        const Bits nonzero = tile.gates.nonzero(l);
        if (sums[l].weight.data) Layout::add_outer(above, nonzero, below, sums[l].weight);
        if (sums[l].bias.data) Layout::add_up(above, sums[l].bias);
        if (weights[l].data)
          Layout::link(above, nonzero, weights[l], tile.gates.after(l - 1), below);
      }
      if (job.grad_x) {
        Layout::write(tile.values(0),
                      Array::of(job.grad_x, network.dtype, rows, network.inputs(), first));
      }
    });
  });

  for (int l = 0; l < depth; ++l) {
    const auto sums = [&](int task) { return all_sums[int64_t{task} * depth + l]; };
    if (void* gradient = layers[l].grad_weight) {
      const auto part = [&](int task) { return sums(task).weight; };
      write_sum<T>(context, tasks.count, part, weight_array(gradient, network, l));
    }
    if (void* gradient = layers[l].grad_bias) {
      const auto part = [&](int task) { return sums(task).bias; };
      write_sum<T>(context, tasks.count, part,
                   Array::of(gradient, network.dtype, 1, layers[l].out));
    }
  }
}

}  // namespace

template <>
void run(const Context& context, const MlpForward& job) {
  const Network& network = job.network;
  with_acc_type(network.dtype, [&](auto acc) {
    using T = decltype(acc);
    // A single layer saves no masks, so it may take the narrow layout if its rows are too short to
    // fill vectors.
    const bool small = network.layers.size() == 1 && network.inputs() <= 2 * kLanes<T> &&
                       network.outputs() < kLanes<T>;
    (small || is_narrow<T>(network) ? mlp_forward<Narrow<T>> : mlp_forward<Wide<T>>)(context, job);
  });
}

template <>
void run(const Context& context, const MlpBackward& job) {
  with_layout(job.network, [&](auto layout) { mlp_backward<decltype(layout)>(context, job); });
}

}  // namespace monofast::MONOFAST_ISA
