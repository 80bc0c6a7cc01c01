#include "cpu/switch_rows.h"

#include "cpu/vector_math.h"

namespace monofast::MONOFAST_ISA::sign_switch {
namespace {

// What the weights multiply: f(x) and f(-x) for a switch on the input, and otherwise x twice.
template <class T>
struct Terms {
  Matrix<T> half[2];

  Terms(const Context& context, Arena& arena, const Switch& layer) {
    const int rows = static_cast<int>(layer.rows);
    half[0] = half[1] = pack<T>(context, arena, Array::of(layer.x, layer.dtype, rows, layer.in));
    if (layer.on_output) return;
    half[1] = Matrix<T>::uninitialised(arena, rows, layer.in);
    with_activation(layer.activation.as<T>(), [&](auto f) {
      for (int row = 0; row < rows; ++row) {
        for (int col = 0; col < layer.in; col += kLanes<T>) {
          const auto at = f(load(half[0].at(row, col)));
          store(half[0].at(row, col), at.value), store(half[1].at(row, col), at.mirror_value);
        }
      }
    });
  }
};

// Adds the terms [begin, end) of one row to its sums, of which a switch on the input uses one half.
template <bool OnOutput, int Vectors, class T>
void add_block(const Single<T>* weights, int begin, int end, const T* plus, const T* minus,
               Pair<T>& to) {
  Vec<T> sum[2][Vectors];
  unrolled<2 * Vectors>([&](auto i) { sum[i / Vectors][i % Vectors] = Vec<T>{}; });
  for (int t = begin; t < end; ++t) {
    const Vec<T> p = plus[t] - Vec<T>{}, m = minus[t] - Vec<T>{};
    unrolled<Vectors>([&](auto v) __attribute__((always_inline)) {
      const Vec<T> weight = weights[t].rows[v];
      if constexpr (OnOutput) {
        // Both factors are masked, since zero times an infinite one would be NaN.
        const Vec<T> zero{};
        sum[0][v] += (weight < 0 ? zero : weight) * (weight < 0 ? zero : p);
        sum[1][v] += (weight < 0 ? weight : zero) * (weight < 0 ? m : zero);
      } else {
        sum[0][v] += weight * (weight < 0 ? m : p);
      }
    });
  }
  unrolled<(1 + OnOutput) * Vectors>(
      [&](auto i) { to.half[i / Vectors].rows[i % Vectors] += sum[i / Vectors][i % Vectors]; });
}

template <int Vectors, class T>
void add_chunk(bool on_output, const Single<T>* weights, int count, const T* plus, const T* minus,
               Pair<T>& sums) {
  const auto add = on_output ? add_block<true, Vectors, T> : add_block<false, Vectors, T>;
  const int block = resident_bytes() / (on_output ? sizeof(Single<T>) : sizeof(Pair<T>));
  for_runs(0, count, block,
           [&](int begin, int terms) { add(weights, begin, begin + terms, plus, minus, sums); });
}

// The outputs [left, left + count), at most kTileRows of them.
template <class T>
void forward_outputs(const SwitchForward& job, const Terms<T>& terms, int left, int count) {
  const Switch& layer = job.layer;
  const int rows = static_cast<int>(layer.rows), vectors = ceil_div(count, kLanes<T>);
  const auto outputs_of = [&](const void* data, int row) {
    return Array::of(data, layer.dtype, 1, layer.out, row).column_range(left, count);
  };
  const auto as_row = [&](Single<T>& values) {
    return Matrix<T>::view(reinterpret_cast<T*>(values.rows), 1, count, kTileRows<T>);
  };
  Single<T> bias{}, weights[kChunk];
  if (layer.bias) read_rows(outputs_of(layer.bias, 0), as_row(bias), 0, 1);
  Pair<T> sums[kLanes<T> / 2];
  std::fill_n(sums, rows, Pair<T>{{bias, bias}});

  for_runs(0, layer.in, kChunk, [&](int first, int size) {
    checkpoint(int64_t{kLanes<T>} * size * count);
    const Window chunk{
        const_cast<void*>(layer.weight), layer.dtype, layer.in, left, count, first, size};
    read_columns(chunk, reinterpret_cast<T*>(weights));
    with_constant<kTileVectors>(vectors, [&](auto v) {
      for (int row = 0; row < rows; ++row) {
        add_chunk<v>(layer.on_output, weights, size, terms.half[0].at(row, first),
                     terms.half[1].at(row, first), sums[row]);
      }
    });
  });

  for (int row = 0; row < rows; ++row) {
    Single<T>* z = sums[row].half;
    if (layer.on_output) {
      with_activation(layer.activation.as<T>(), [&](auto f) {
        for (int v = 0; v < vectors; ++v)
          z[0].rows[v] = f(z[0].rows[v]).value - f(z[1].rows[v]).value;
      });
    }
    write_rows(as_row(z[0]), outputs_of(job.y, row), 0, 1);
  }
}

}  // namespace

template <class T>
void forward_few_rows(const Context& context, const SwitchForward& job) {
  const Switch& layer = job.layer;
  Arena arena;
  const Terms<T> terms(context, arena, layer);
  const Tasks tasks(layer.out, int64_t{kLanes<T>} * layer.in, context.threads);
  tasks.in_steps_of(kLanes<T>).run(context, [&](int, int begin, int end) {
    for_runs(begin, end, kTileRows<T>,
             [&](int left, int count) { forward_outputs(job, terms, left, count); });
  });
}

template void forward_few_rows<float>(const Context&, const SwitchForward&);
template void forward_few_rows<double>(const Context&, const SwitchForward&);

}  // namespace monofast::MONOFAST_ISA::sign_switch
