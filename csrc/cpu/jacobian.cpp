#include "cpu/jacobian.h"

namespace monofast::MONOFAST_ISA {
namespace {

// One thread's sweep: values[i] is what enters link i, and values[links] the partials.
template <class T>
struct Sweep {
  const Orientation& chain;
  const std::vector<Matrix<T>>& links;
  std::vector<Matrix<T>> values;

  Sweep(Arena& arena, const Orientation& chain, const std::vector<Matrix<T>>& links, int capacity)
      : chain(chain), links(links), values(1) {
    for (const auto& link : links) {
      values.push_back(Matrix<T>::uninitialised(arena, capacity, link.cols));
    }
  }

  // Fills values[1..last] and returns the last of them.
  Matrix<T> run(const Gates<T>& gates, int source, int rows, int last) const {
    Matrix<T> carried = links[0].repeat(source, rows);
    for (int i = 1; i <= last && i < chain.links; ++i) {
      const Gate<T>& gate = gates[chain.gate(i)];
      gate.pass(carried, values[i].top(rows));
      if (i == last) return values[i].top(rows);
      carried = values[i + 1].top(rows);
      multiply(values[i].top(rows), gate.nonzero(), links[i], carried);
    }
    return carried;
  }
};

// One task's share of the links' gradients.
template <class T>
class LinkGradients {
 public:
  std::vector<Matrix<T>> sums;

  // `transposed` holds the links from the third on.
  LinkGradients(Arena& results, Arena& scratch, const Orientation& chain,
                const std::vector<Matrix<T>>& links, const std::vector<Matrix<T>>& transposed,
                int capacity)
      : chain_(chain),
        links_(links),
        transposed_(transposed),
        gates_(chain.network, true),
        sweep_(scratch, chain, links, capacity),
        mask_words_(chain.network.mask_words()),
        masks_(scratch.uninitialised<uint64_t>(int64_t{capacity} * mask_words_)) {
    gates_.move_to(masks_);
    for (const auto& link : links) sums.push_back(Matrix<T>::zeros(results, link.rows, link.cols));
    if (chain.links == 1) return;
    gated_ = chain.sources == 1 ? sums[1] : Matrix<T>::zeros(scratch, links[1].rows, links[1].cols);
    ones_ = Matrix<T>::uninitialised(scratch, 1, links[1].rows);
    std::fill_n(ones_.data, ones_.storage(), T{1});
    spare_.resize(chain.links);
    for (int i = 2; i < chain.links; ++i) {
      spare_[i] = Matrix<T>::uninitialised(scratch, capacity, links[i].rows);
    }
  }

  // Where the caller writes the gradient of the partials, one row per tile row.
  const Matrix<T>& seeds() const { return sweep_.values.back(); }

  void take_masks(int tile_row, int64_t row) {
    const uint64_t* from = chain_.jacobian.masks + row * mask_words_;
    for (int w = 0; w < mask_words_; ++w) masks_[tile_row * mask_words_ + w] = from[w];
  }

  void add_tile(int source, int rows) {
    Matrix<T> tangent = seeds().top(rows);
    if (chain_.links == 1) return add_rows(tangent, sums[0].repeat(source, 1));
    if (chain_.links > 2) sweep_.run(gates_, source, rows, chain_.links - 1);
    Bits nonzero;
    for (int i = chain_.links - 1; i >= 2; --i) {
      const Gate<T>& gate = gates_[chain_.gate(i)];
      add_outer_products(sweep_.values[i].top(rows), gate.nonzero(), tangent, sums[i]);
      multiply(tangent, nonzero, transposed_[i], spare_[i].top(rows));
      tangent = spare_[i].top(rows);
      gate.pass(tangent, tangent);
      nonzero = gate.nonzero();
    }
    const Gate<T>& gate = gates_[chain_.gate(1)];
    const Matrix<T> derivative = sweep_.values[1].top(rows);
    gate.pass(ones_.repeat(0, rows), derivative);
    add_outer_products(derivative, gate.nonzero(), tangent, gated_);
  }

  // The source's row of B0 is the same for all rows, so it can be left out of the sum over them,
  // gated = Σ D tangent. Both remaining gradients follow from that sum, which spares the tangent
  // its pass through B1: ∂B1[k] = B0[source, k] gated[k] and ∂B0[source, k] = B1[k] · gated[k].
  void finish_source(int source) {
    if (chain_.links == 1) return;
    for_runs(0, gated_.cols, kPanel<T>, [&](int col, int cols) {
      for (int k = 0; k < gated_.rows; ++k) {
        const T scale = *links_[0].at(source, k), *weights = links_[1].at(k, col);
        T *gated = gated_.at(k, col), *sum = sums[1].at(k, col);
        Vec<T> dot{};
        for (int j = 0; j < cols; j += kLanes<T>) {
          const Vec<T> value = load(gated + j);
          dot += value * load(weights + j);
          store(gated + j, Vec<T>{});  // first, since with one source it is the sum itself
          store(sum + j, load(sum + j) + scale * value);
        }
        T total = 0;
        for (int lane = 0; lane < kLanes<T>; ++lane) total += dot[lane];
        *sums[0].at(source, k) += total;
      }
    });
  }

 private:
  const Orientation& chain_;
  const std::vector<Matrix<T>>&links_, &transposed_;
  Gates<T> gates_;
  Sweep<T> sweep_;
  int mask_words_;
  uint64_t* masks_;
  Matrix<T> gated_, ones_;
  std::vector<Matrix<T>> spare_;
};

}  // namespace

template <class T>
void sweep_rows(const Context& context, const Orientation& chain, const Tasks& tasks, const void* x,
                void* y, const Emit<T>& emit) {
  const Network& network = chain.network;
  Arena shared;
  const PackedNetwork<T> packed(context, shared, network);
  std::vector<Matrix<T>> links;
  for (int i = 0; i < chain.links; ++i) {
    const bool same_as_forward = !chain.from_outputs && i > 0;
    links.push_back(same_as_forward ? packed.weights[i]
                                    : pack<T>(context, shared, chain.link_weight(i)));
  }
  const int mask_words = network.mask_words();

  tasks.run(context, [&](int task, int64_t begin, int64_t end) {
    Arena arena;
    const int capacity = tile_rows(network, end - begin);
    ForwardTile<T> tile(arena, packed, capacity);
    const Sweep<T> sweep(arena, chain, links, capacity);
    T* poison = arena.uninitialised<T>(capacity);

    for_runs(begin, end, capacity, [&](int64_t first, int rows) {
      if (chain.jacobian.masks) tile.gates.move_to(chain.jacobian.masks + first * mask_words);
      tile.read(x, first, rows, false);
      std::fill_n(poison, rows, T{});
      tile.run(chain.links, [&](int l, const Matrix<T>& z) {
        // Any input that is not finite shows in every unit of the first layer, so one will do.
        const int cols = l + 1 == chain.links ? z.cols : l == 0;
        for (int j = 0; j < cols; ++j) {
          for (int r = 0; r < rows; ++r) poison[r] += *z.at(r, j) * 0;
        }
      });
      if (y) {
        const auto to = Array::of(y, real_dtype(network.dtype), rows, network.outputs(), first);
        write_rows(tile.values(chain.links), to, 0, rows);
      }
      for (int source = 0; source < chain.sources; ++source) {
        emit(task, first, source, sweep.run(tile.gates, source, rows, chain.links), poison);
      }
    });
  });
}

template <class T>
void backpropagate(const Context& context, const Orientation& chain,
                   const std::vector<int64_t>& rows, const Seed<T>& seed) {
  const Network& network = chain.network;
  for (int l = 0; l < chain.links; ++l) {
    const Layer& layer = network.layers[l];
    if (layer.grad_bias) Array::of(layer.grad_bias, network.dtype, 1, layer.out).clear();
    if (layer.grad_weight && (l == 0 || rows.empty())) {
      weight_array(layer.grad_weight, network, l).clear();
    }
  }
  if (rows.empty()) return;

  Arena shared;
  std::vector<Matrix<T>> links, transposed(chain.links);
  for (int i = 0; i < chain.links; ++i) {
    links.push_back(pack<T>(context, shared, chain.link_weight(i)));
    if (i >= 2) transposed[i] = pack<T>(context, shared, chain.link_weight(i).transposed());
  }

  const Tasks tasks = gradient_tasks(context, rows.size(), chain.row_cost(), weight_count(network));
  std::vector<Arena> results(tasks.count);
  std::vector<std::vector<Matrix<T>>> sums(tasks.count);
  tasks.run(context, [&](int task, int64_t begin, int64_t end) {
    Arena scratch;
    const int capacity = tile_rows(network, end - begin);
    LinkGradients<T> gradients(results[task], scratch, chain, links, transposed, capacity);
    gradients.seeds().clear();
    for (int source = 0; source < chain.sources; ++source) {
      int filled = 0;
      for (int64_t i = begin; i < end; ++i) {
        if (!seed(rows[i], source, gradients.seeds(), filled)) continue;
        gradients.take_masks(filled++, rows[i]);
        if (filled == capacity) gradients.add_tile(source, std::exchange(filled, 0));
      }
      if (filled) gradients.add_tile(source, filled);
      gradients.finish_source(source);
    }
    sums[task] = std::move(gradients.sums);
  });

  for (int i = 0; i < chain.links; ++i) {
    if (void* gradient = network.layers[chain.layer(i)].grad_weight) {
      const auto part = [&](int task) { return sums[task][i]; };
      write_sum<T>(context, tasks.count, part, chain.link_array(i, gradient));
    }
  }
}

#define MONOFAST_INSTANTIATE(T)                                                                  \
  template void sweep_rows(const Context&, const Orientation&, const Tasks&, const void*, void*, \
                           const Emit<T>&);                                                      \
  template void backpropagate(const Context&, const Orientation&, const std::vector<int64_t>&,   \
                              const Seed<T>&);
MONOFAST_INSTANTIATE(float)
MONOFAST_INSTANTIATE(double)

}  // namespace monofast::MONOFAST_ISA
