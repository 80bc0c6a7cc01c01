// The element-wise steps of the sign switch, on `count` features of a tile.
#pragma once

#include "cpu/switch_tile.h"
#include "cpu/vector_math.h"
#include "jobs/switch.h"

namespace monofast::MONOFAST_ISA::sign_switch {

// The rows [top, top + rows) of a layer.
template <class T>
struct Tile {
  const Switch& layer;
  int64_t top;
  int rows, vectors = ceil_div(rows, kLanes<T>);

  // Features [left, left + count) of these rows, in an array of this width.
  Window window(const void* data, int width, int left, int count) const {
    return {const_cast<void*>(data), layer.dtype, width, top, rows, left, count};
  }

  void read(const void* data, int width, int left, int count, Single<T>* to) const {
    read_columns(window(data, width, left, count), reinterpret_cast<T*>(to));
  }

  void write(const Single<T>* from, void* data, int width, int left, int count) const {
    write_columns(reinterpret_cast<const T*>(from), window(data, width, left, count));
  }

  // to = f(x), f(-x)
  void activate_input(int count, const Single<T>* x, Pair<T>* to) const {
    each(count, [=](auto f, int i, int v) {
      const auto at = f(x[i].rows[v]);
      to[i].half[0].rows[v] = at.value, to[i].half[1].rows[v] = at.mirror_value;
    });
  }

  // Replaces x by its gradient, given that of f(x) and f(-x).
  void input_gradient(int count, const Pair<T>* above, Single<T>* x) const {
    each(count, [=](auto f, int i, int v) {
      const auto at = f(x[i].rows[v]);
      x[i].rows[v] = at.derivative * above[i].half[0].rows[v] -
                     at.mirror_derivative * above[i].half[1].rows[v];
    });
  }

  // y = f(z+) - f(z-) for the outputs from `left` on, whose derivatives are saved if the job asks.
  void activate_output(int left, int count, const Pair<T>* z, Single<T>* y) const {
    if (saves_bits() && layer.saved) save_bits(left, count, z);
    T* derivatives = saves_bits() || !layer.saved ? nullptr : saved_derivatives(left);
    each(count, [=, vectors = vectors](auto f, int i, int v) {
      const auto plus = f(z[i].half[0].rows[v]), minus = f(z[i].half[1].rows[v]);
      y[i].rows[v] = plus.value - minus.value;
      if (derivatives) {
        T* both = derivatives + (i * vectors + v) * 2 * kLanes<T>;
        store(both, plus.derivative), store(both + kLanes<T>, minus.derivative);
      }
    });
  }

  // to = the gradient of z+ and z-, given that of y.
  void output_gradient(int left, int count, const Single<T>* above, Pair<T>* to) const {
    const int used = vectors;
    if (!saves_bits()) {
      const T* derivatives = saved_derivatives(left);
      for (int i = 0; i < count; ++i) {
        for (int v = 0; v < used; ++v, derivatives += 2 * kLanes<T>) {
          const Vec<T> gradient = above[i].rows[v];
          to[i].half[0].rows[v] = gradient * load(derivatives);
          to[i].half[1].rows[v] = -gradient * load(derivatives + kLanes<T>);
        }
      }
      return;
    }
    const T negative_slope =
        layer.activation.family == Family::kRelu ? 0 : layer.activation.negative_slope;
    for (int i = 0; i < count; ++i) {
      Vec<Word> bits = load(saved_bits(left + i)) >> i % kPerWord * kBits;
      for (int v = 0; v < used; ++v, bits >>= 2) {
        const Vec<T> gradient = above[i].rows[v], closed = gradient * negative_slope;
        to[i].half[0].rows[v] = (bits & 1) == 0 ? closed : gradient;
        to[i].half[1].rows[v] = -((bits & 2) == 0 ? closed : gradient);
      }
    }
  }

 private:
  // Each lane of a saved vector holds z+ > 0 and z- > 0 for its rows of kPerWord outputs.
  using Word = std::make_unsigned_t<LaneInt<T>>;
  static constexpr int kBits = 2 * kTileVectors, kPerWord = 8 * sizeof(Word) / kBits;

  bool saves_bits() const { return is_piecewise_linear(layer.activation.family); }

  Word* saved_bits(int output) const {
    const int64_t index = top / kTileRows<T> * ceil_div(layer.out, kPerWord) + output / kPerWord;
    return static_cast<Word*>(layer.saved) + index * kLanes<T>;
  }

  T* saved_derivatives(int left) const {
    return static_cast<T*>(layer.saved) +
           2 * (top * layer.out + int64_t{left} * vectors * kLanes<T>);
  }

  // `left` is a multiple of kPerWord.
  void save_bits(int left, int count, const Pair<T>* z) const {
    for_runs(0, count, kPerWord, [&, used = vectors](int first, int outputs) {
      Vec<Word> word{};
      for (int i = 0; i < outputs; ++i) {
        Flags<T> bits{};
        for (int v = used - 1; v >= 0; --v) {  // a true flag is -1
          bits += bits - (z[first + i].half[1].rows[v] > 0);
          bits += bits - (z[first + i].half[0].rows[v] > 0);
        }
        word |= (Vec<Word>)bits << i * kBits;
      }
      store(saved_bits(left + first), word);
    });
  }

  // Calls body(activation, feature, vector).
  template <class Body>
  MONOFAST_INLINE void each(int count, Body body) const {
    with_activation(layer.activation.as<T>(), [=, used = vectors](auto f) {
      for (int i = 0; i < count; ++i) {
#pragma GCC unroll 1
        for (int v = 0; v < used; ++v) body(f, i, v);
      }
    });
  }
};

}  // namespace monofast::MONOFAST_ISA::sign_switch
