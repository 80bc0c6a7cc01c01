#include "cpu/jacobian.h"

#include "cpu/shuffle.h"

namespace monofast::MONOFAST_ISA {
namespace {

// The links as operands of products, shared by all threads. The first link is never multiplied: a
// sweep reads one row of it.
template <class Layout>
struct Links {
  using Weights = typename Layout::Weights;
  Matrix<typename Layout::Acc> first;
  Weights* later;  // indexed by link

  // Prepares the first `count` links. `forward` are the layers' own operands, or null.
  Links(const Context& context, Arena& arena, const Orientation& chain, int count,
        const Weights* forward)
      : first(pack<typename Layout::Acc>(context, arena, chain.link_weight(0))),
        later(arena.zeros<Weights>(chain.links)) {
    for (int i = 1; i < count; ++i) {
      const bool same = forward && !chain.from_outputs;
      later[i] = same ? forward[i] : Layout::weights(context, arena, chain.link_weight(i));
    }
  }
};

// One thread's sweep: values[i] is what enters link i, and values[links] the partials.
template <class Layout>
struct Sweep {
  using Tile = typename Layout::Tile;
  const Orientation& chain;
  const Links<Layout>& links;
  Tile* values;

  Sweep(Arena& arena, const Orientation& chain, const Links<Layout>& links, int capacity)
      : chain(chain), links(links), values(arena.zeros<Tile>(chain.links + 1)) {
    for (int i = 0; i < chain.links; ++i) {
      values[i + 1] = Tile::uninitialised(arena, capacity, chain.link_weight(i).cols);
    }
  }

  // Fills values[1..last] and returns the last of them.
  Tile run(const Gates<Layout>& gates, int start, int rows, int last) const {
    const auto first_row = links.first.repeat(start, rows);
    if constexpr (std::is_same_v<const Tile, decltype(first_row)>) {
      if (chain.links == 1) return first_row;  // a lone layer is never narrow
    }
    Layout::repeat(first_row, *gates.after(chain.gate(1)), values[1].top(rows));
    for (int i = 1; i < last; ++i) {
      Layout::link(values[i].top(rows), gates.nonzero(chain.gate(i)), links.later[i],
                   gates.after(chain.gate(i + 1)), values[i + 1].top(rows));
    }
    return values[last].top(rows);
  }
};

// What the backward pass needs of the weights.
template <class Layout>
struct BackwardLinks : Links<Layout> {
  using T = typename Layout::Acc;
  using Weights = typename Layout::Weights;
  Matrix<T> second;
  Weights* transposed;  // from the third link on

  BackwardLinks(const Context& context, Arena& arena, const Orientation& chain)
      : Links<Layout>(context, arena, chain, chain.links - 1, nullptr),
        transposed(arena.zeros<Weights>(chain.links)) {
    if constexpr (std::is_base_of_v<Matrix<T>, Weights>) {
      if (chain.links > 2 && !this->later[1].thin) second = this->later[1];
    }
    if (chain.links > 1 && !second.data) second = pack<T>(context, arena, chain.link_weight(1));
    for (int i = 2; i < chain.links; ++i) {
      transposed[i] = Layout::weights(context, arena, chain.link_weight(i).transposed());
    }
  }
};

// The links' gradients, summed over the rows of one task.
template <class Layout>
class LinkGradients {
 public:
  using T = typename Layout::Acc;
  using Tile = typename Layout::Tile;
  Matrix<T>* sums;
  const Gates<Layout> gates;

  LinkGradients(Arena& results, Arena& scratch, const Orientation& chain,
                const BackwardLinks<Layout>& links, int capacity)
      : sums(results.zeros<Matrix<T>>(chain.links)),
        gates(scratch, chain.network, true, capacity),
        chain_(chain),
        links_(links),
        sweep_(scratch, chain, links, capacity),
        tangents_(scratch.zeros<Tile>(chain.links)) {
    for (int i = 0; i < chain.links; ++i) {
      const Array link = chain.link_weight(i);
      sums[i] = Matrix<T>::zeros(results, link.rows, link.cols);
      if (i >= 2) tangents_[i] = Tile::uninitialised(scratch, capacity, link.rows);
    }
    seeds().clear();
    if (chain.links == 1) return;
    gated_ = chain.n_starts == 1 ? sums[1] : Matrix<T>::zeros(scratch, sums[1].rows, sums[1].cols);
    ones_ = Matrix<T>::uninitialised(scratch, 1, gated_.rows);
    std::fill_n(ones_.data, ones_.storage(), T{1});
  }

  // Where the caller writes the gradient of the partials, one row per tile row.
  const Tile& seeds() const { return sweep_.values[chain_.links]; }

  void add_tile(int start, int rows) {
    Tile tangent = seeds().top(rows);
    if (chain_.links == 1) return Layout::add_up(tangent, sums[0].repeat(start, 1));
    if (chain_.links > 2) sweep_.run(gates, start, rows, chain_.links - 1);
    for (int i = chain_.links - 1; i >= 2; --i) {
      const int gate = chain_.gate(i);
      Layout::add_outer(sweep_.values[i].top(rows), gates.nonzero(gate), tangent, sums[i]);
      Layout::link(tangent, gates.nonzero(chain_.gate(i + 1)), links_.transposed[i],
                   gates.after(gate), tangents_[i].top(rows));
      tangent = tangents_[i].top(rows);
    }
    const Tile derivative = sweep_.values[1].top(rows);
    Layout::repeat(ones_, *gates.after(chain_.gate(1)), derivative);
    Layout::add_outer(derivative, gates.nonzero(chain_.gate(1)), tangent, gated_);
  }

  // Call after the last tile of a start. Its row of B0 is the same for every row of the batch, so
  // it factors out of the sum over the batch, gated = Σ D tangent. The gradients of B0 and B1 both
  // follow from that sum, which saves multiplying each tangent by B1: ∂B1[k] = B0[start, k]
  // gated[k] and ∂B0[start, k] = B1[k] · gated[k].
  void finish_sweeps(int start) {
    if (chain_.links == 1) return;
    for_runs(0, gated_.cols, kPanel<T>, [&](int col, int cols) {
      for (int k = 0; k < gated_.rows; ++k) {
        const T scale = *links_.first.at(start, k), *weights = links_.second.at(k, col);
        T *gated = gated_.at(k, col), *sum = sums[1].at(k, col);
        Vec<T> dot{};
        for (int j = 0; j < cols; j += kLanes<T>) {
          const Vec<T> value = load(gated + j);
          dot += value * load(weights + j);
          store(gated + j, Vec<T>{});  // first: with one start, `gated` aliases `sum`
          store(sum + j, load(sum + j) + scale * value);
        }
        *sums[0].at(start, k) += sum_of_lanes<T>(dot);
      }
    });
  }

 private:
  const Orientation& chain_;
  const BackwardLinks<Layout>& links_;
  Sweep<Layout> sweep_;
  Tile* tangents_;
  Matrix<T> gated_, ones_;
};

// Removes the first `count` rows from a set, and returns them.
RowSet take_rows(RowSet& rows, int count) {
  const RowSet before = rows;
  if (__builtin_popcountll(rows) <= count) rows = 0;
  for (; rows && count; --count) rows &= rows - 1;
  return before ^ rows;
}

}  // namespace

template <class Layout>
void sweep_rows(const Context& context, const Orientation& chain, const Tasks& tasks, const void* x,
                void* y, const Emit<Layout>& emit) {
  const Network& network = chain.network;
  Arena shared;
  const PackedNetwork<Layout> packed(context, shared, network);
  const Links<Layout> links(context, shared, chain, chain.links, packed.weights);
  const int mask_words = network.mask_words();

  tasks.run(context, [&](int task, int64_t begin_row, int64_t end_row) {
    Arena arena;
    const int capacity = tile_rows<Layout>(network, end_row - begin_row);
    ForwardTile<Layout> tile(arena, packed, capacity);
    const Sweep<Layout> sweep(arena, chain, links, capacity);
    RowSet* poisoned = arena.uninitialised<RowSet>(capacity / kBlock);

    for_runs(begin_row, end_row, capacity, [&](int64_t first, int rows) {
      if (chain.jacobian.masks) tile.gates.move_to(chain.jacobian.masks + first * mask_words);
      tile.run(x, first, rows, chain.links, true);
      const auto input = tile.values(0), output = tile.values(chain.links);
      if (y)
        Layout::write(output, Array::of(y, acc_dtype(network.dtype), rows, output.cols, first));
      for_runs(0, rows, kBlock, [&](int top, int count) {
        poisoned[top / kBlock] = Layout::not_finite(input.from_row(top, count)) |
                                 Layout::not_finite(output.from_row(top, count));
      });
      for (int start = 0; start < chain.n_starts; ++start) {
        checkpoint(int64_t{kBlock} * rows * chain.n_ends);  // a lone layer's sweep has no product
        const auto partials = sweep.run(tile.gates, start, rows, chain.links);
        for_runs(0, rows, kBlock, [&](int top, int count) {
          emit(task, first + top, start, partials.from_row(top, count), poisoned[top / kBlock]);
        });
      }
    });
  });
}

template <class Layout>
void backpropagate(const Context& context, const Orientation& chain, const Seeds<Layout>& seeds) {
  using T = typename Layout::Acc;
  const Network& network = chain.network;
  const int64_t blocks = ceil_div(chain.jacobian.rows, kBlock), n_starts = chain.n_starts;
  Arena shared;
  RowSet* live = shared.uninitialised<RowSet>(blocks * n_starts);
  int64_t *sweeps_before = shared.uninitialised<int64_t>(blocks), sweeps = 0;
  for (int64_t block = 0; block < blocks; ++block) {
    checkpoint(kBlock * n_starts * chain.n_ends);
    sweeps_before[block] = sweeps;
    for (int start = 0; start < n_starts; ++start) {
      sweeps += __builtin_popcountll(live[block * n_starts + start] = seeds.live(block, start));
    }
  }

  for (int l = 0; l < chain.links; ++l) {
    const Layer& layer = network.layers[l];
    if (layer.grad_bias) Array::of(layer.grad_bias, network.dtype, 1, layer.out).clear();
    if (layer.grad_weight && (l == 0 || sweeps == 0)) {
      weight_array(layer.grad_weight, network, l).clear();
    }
  }
  if (sweeps == 0) return;

  const BackwardLinks<Layout> links(context, shared, chain);
  const int64_t size = weight_count(network), block_words = int64_t{kBlock} * network.mask_words();
  const Tasks tasks =
      gradient_tasks(context, sweeps, 2 * pass_cost(network), size).in_steps_of(kBlock);
  std::vector<Arena> results(tasks.count);
  Matrix<T>** sums = shared.zeros<Matrix<T>*>(tasks.count);
  tasks.run(context, [&](int task, int64_t first_sweep, int64_t end_sweep) {
    const auto block_at = [&](int64_t sweep) {
      return std::lower_bound(sweeps_before, sweeps_before + blocks, sweep) - sweeps_before;
    };
    const int64_t begin_block = block_at(first_sweep), end_block = block_at(end_sweep);
    Arena scratch;
    const int capacity = tile_rows<Layout>(network, end_sweep - first_sweep);
    LinkGradients<Layout> gradients(results[task], scratch, chain, links, capacity);
    for (int start = 0; start < n_starts; ++start) {
      int filled = 0;
      for (int64_t block = begin_block; block < end_block; ++block) {
        for (RowSet left = live[block * n_starts + start]; left;) {
          const RowSet rows = take_rows(left, capacity - filled);
          seeds.write(block, start, rows, gradients.seeds(), filled);
          gradients.gates.gather(chain.jacobian.masks + block * block_words, rows, filled);
          filled += __builtin_popcountll(rows);
          if (filled == capacity) gradients.add_tile(start, std::exchange(filled, 0));
        }
      }
      if (filled) gradients.add_tile(start, filled);
      gradients.finish_sweeps(start);
    }
    sums[task] = gradients.sums;
  });

  for (int i = 0; i < chain.links; ++i) {
    if (void* gradient = network.layers[chain.layer(i)].grad_weight) {
      const auto part = [&](int task) { return sums[task][i]; };
      write_sum<T>(context, tasks.count, part, chain.link_array(i, gradient));
    }
  }
}

#define MONOFAST_INSTANTIATE(Layout)                                                              \
  template void sweep_rows<Layout>(const Context&, const Orientation&, const Tasks&, const void*, \
                                   void*, const Emit<Layout>&);                                   \
  template void backpropagate(const Context&, const Orientation&, const Seeds<Layout>&);
MONOFAST_FOR_LAYOUTS(MONOFAST_INSTANTIATE)

}  // namespace monofast::MONOFAST_ISA
