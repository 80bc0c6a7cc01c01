#include "cpu/activation.h"

namespace monofast::MONOFAST_ISA {
namespace {

// Calls body(col, cols, vectors, closed) for the columns of each mask word; closed(v) is what a
// closed unit makes of v. ReLU gives exactly 0, where a product would turn -inf into NaN.
template <class T, class Body>
MONOFAST_INLINE void for_words(int width, T slope, Body&& body) {
  for_runs(0, width, kBlock, [&](int col, int cols) {
    const int vectors = ceil_div(cols, kLanes<T>);
    if (slope != 0) return body(col, cols, vectors, [slope](Vec<T> v) { return v * slope; });
    const auto zero = [](Vec<T>) { return Vec<T>{}; };
    if (vectors > kStripVectors) return body(col, cols, vectors, zero);
    with_constant<kStripVectors>(vectors, [&](auto count) { body(col, cols, count, zero); });
  });
}

}  // namespace

template <class T>
void Gate<T>::activate(const Matrix<T>& z) const {
  for_words(z.cols, slope, [z, mask = mask](int col, int cols, auto vectors, auto closed) {
    const uint64_t units = ~uint64_t{0} >> (kBlock - cols);
    T* values = z.at(0, col);
    uint64_t* word = &mask.at(0, col);
    for (int row = 0; row < z.rows; ++row, values += z.row_stride, word += mask.row_stride) {
      uint64_t closed_bits = 0;
      for (int v = 0; v < vectors; ++v) {
        const Vec<T> value = load(values + v * kLanes<T>);
        const Flags<T> is_closed = value <= 0;
        store(values + v * kLanes<T>, where<T>(is_closed, closed(value), value));
        closed_bits |= bits_of<T>(is_closed) << (v * kLanes<T>);
      }
      *word = ~closed_bits & units;
    }
  });
}

template <class T>
void Gate<T>::pass(const Matrix<T>& from, const Matrix<T>& to) const {
  for_words(to.cols, slope, [from, to, mask = mask](int col, int, auto vectors, auto closed) {
    const T* values = from.at(0, col);
    T* result = to.at(0, col);
    for (int row = 0; row < to.rows; ++row, values += from.row_stride, result += to.row_stride) {
      const uint64_t bits = mask.at(row, col);
      for (int v = 0; v < vectors; ++v) {
        const Vec<T> value = load(values + v * kLanes<T>);
        const Flags<T> is_open = flags_of<T>(bits, v * kLanes<T>);
        store(result + v * kLanes<T>, where<T>(is_open, value, closed(value)));
      }
    }
  });
}

template struct Gate<float>;
template struct Gate<double>;

}  // namespace monofast::MONOFAST_ISA
