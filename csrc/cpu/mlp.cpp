// A network's own forward and backward pass, one tile of rows at a time.
#include "cpu/forward.h"

namespace monofast::MONOFAST_ISA {
namespace {

template <class T>
void mlp_forward(const Context& context, const MlpForward& job) {
  const Network& network = job.network;
  const int depth = static_cast<int>(network.layers.size());
  Arena shared;
  const PackedNetwork<T> packed(context, shared, network);
  Tasks::balanced(context, job.rows, weight_count(network))
      .run(context, [&](int, int64_t begin, int64_t end) {
        Arena arena;
        const int capacity = tile_rows(network, end - begin);
        ForwardTile<T> tile(arena, packed, capacity);
        for_runs(begin, end, capacity, [&](int64_t first, int rows) {
          tile.read(job.x, first, rows, false);
          tile.run(depth);
          const auto y = Array::of(job.y, network.dtype, rows, network.outputs(), first);
          write_rows(tile.values(depth), y, 0, rows);
        });
      });
}

template <class T>
struct LayerSums {
  Matrix<T> weight, bias;
};

template <class T>
void mlp_backward(const Context& context, const MlpBackward& job) {
  const Network& network = job.network;
  const auto& layers = network.layers;
  const int depth = static_cast<int>(layers.size());
  Arena shared;
  const PackedNetwork<T> packed(context, shared, network);
  std::vector<Matrix<T>> weights(depth);
  for (int l = job.grad_x ? 0 : 1; l < depth; ++l) {
    weights[l] = pack<T>(context, shared, weight_array(layers[l].weight, network, l));
  }

  const int64_t size = weight_count(network);
  const Tasks tasks = gradient_tasks(context, job.rows, 3 * size, size);
  std::vector<Arena> results(tasks.count);
  std::vector<LayerSums<T>> all_sums(int64_t{tasks.count} * depth);
  tasks.run(context, [&](int task, int64_t begin, int64_t end) {
    LayerSums<T>* sums = &all_sums[int64_t{task} * depth];
    Arena arena;
    const int capacity = tile_rows(network, end - begin);
    ForwardTile<T> tile(arena, packed, capacity);
    for (int l = 0; l < depth; ++l) {
      const Layer& layer = layers[l];
      if (layer.grad_weight) sums[l].weight = Matrix<T>::zeros(results[task], layer.out, layer.in);
      if (layer.grad_bias) sums[l].bias = Matrix<T>::zeros(results[task], 1, layer.out);
    }

    for_runs(begin, end, capacity, [&](int64_t first, int rows) {
      tile.read(job.x, first, rows, true);
      tile.run(depth - 1);
      // Going down, each activation is overwritten by its gradient once it has been used.
      read_rows(Array::of(job.upstream, network.dtype, rows, network.outputs(), first),
                tile.values(depth), 0, rows);
      for (int l = depth - 1; l >= 0; --l) {
        const Matrix<T> above = tile.values(l + 1), below = tile.values(l);
        const Bits nonzero = l + 1 < depth ? tile.nonzero(l + 1) : Bits{};
        if (sums[l].weight.data) add_outer_products(above, nonzero, below, sums[l].weight);
        if (sums[l].bias.data) add_rows(above, sums[l].bias);
        if (weights[l].data) multiply(above, nonzero, weights[l], below);
        if (l > 0) tile.gates[l - 1].pass(below, below);
      }
      if (job.grad_x) {
        const auto grad_x = Array::of(job.grad_x, network.dtype, rows, network.inputs(), first);
        write_rows(tile.values(0), grad_x, 0, rows);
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
  with_real(job.network.dtype, [&](auto real) { mlp_forward<decltype(real)>(context, job); });
}

template <>
void run(const Context& context, const MlpBackward& job) {
  with_real(job.network.dtype, [&](auto real) { mlp_backward<decltype(real)>(context, job); });
}

}  // namespace monofast::MONOFAST_ISA
