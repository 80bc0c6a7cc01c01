#include "cpu/switch_tile.h"

#include <unistd.h>

#include "cpu/shuffle.h"

namespace monofast::MONOFAST_ISA::sign_switch {
namespace {

// Calls square(row, col, rows, cols, whole) over a row-major array. It goes along the rows, because
// going down a column may hit the same cache set every time. `whole` is a compile-time constant
// that says whether the square has its full size.
template <class T, class Square>
MONOFAST_INLINE void for_squares(int rows, int cols, Square&& square) {
  for_runs(0, rows, kLanes<T>, [&](int row, int height) __attribute__((always_inline)) {
    for_runs(0, cols, kLanes<T>, [&](int col, int width) __attribute__((always_inline)) {
      if (height == kLanes<T> && width == kLanes<T>) {
        square(row, col, height, width, std::true_type{});
      } else {
        square(row, col, height, width, std::false_type{});
      }
    });
  });
}

// `read_columns` for a row-major array of this width.
template <class T>
void to_columns(const T* from, int64_t width, int rows, int cols, T* columns, int64_t stride) {
  for_squares<T>(
      rows, cols,
      [&](int row, int col, int height, int count, auto whole) __attribute__((always_inline)) {
        Vec<T> v[kLanes<T>];
        const T* from_row = from + row * width + col;
        unrolled<kLanes<T>>([&](auto i) __attribute__((always_inline)) {
          v[i] = whole ? load(from_row) : i < height ? load_first(from_row, count) : Vec<T>{};
          from_row += width;
        });
        transpose_squares<T>(v);
        unrolled<kLanes<T>>([&](auto i) { store(columns + (col + i) * stride + row, v[i]); });
      });
}

template <class T>
void from_columns(const T* columns, int64_t stride, int rows, int cols, T* to, int64_t width) {
  for_squares<T>(
      rows, cols,
      [&](int row, int col, int height, int count, auto whole) __attribute__((always_inline)) {
        Vec<T> v[kLanes<T>];
        unrolled<kLanes<T>>([&](auto i) { v[i] = load(columns + (col + i) * stride + row); });
        transpose_squares<T>(v);
        T* to_row = to + row * width + col;
        unrolled<kLanes<T>>([&](auto i) __attribute__((always_inline)) {
          if (whole) {
            store(to_row, v[i]);
          } else if (i < height) {
            store_first(to_row, v[i], count);
          }
          to_row += width;
        });
      });
}

// The window's first element if its array holds T, and else null.
template <class T>
T* direct(const Window& window) {
  if (window.dtype != acc_dtype(window.dtype)) return nullptr;
  return static_cast<T*>(window.data) + window.top * window.width + window.left;
}

template <class T>
__attribute__((noinline)) void read_plain(const Window& from, T* to, int stride) {
  read_rows(from.array(), Matrix<T>::view(to, from.rows, from.cols, stride), 0, from.rows);
}

template <class T>
__attribute__((noinline)) void write_plain(const T* from, int stride, const Window& to) {
  write_rows(Matrix<T>::view(from, to.rows, to.cols, stride), to.array(), 0, to.rows);
}

// to = sum + (*start, or what `to` held)
template <int Vectors, class T>
MONOFAST_INLINE void finish(Vec<T> (&sum)[Vectors], const T* start, Single<T>& to) {
  if (start) {
    const T value = *start;
    unrolled<Vectors>([&](auto v) { to.rows[v] = sum[v] + value; });
  } else {
    unrolled<Vectors>([&](auto v) { to.rows[v] += sum[v]; });
  }
}

template <int Vectors, class T>
void select_block(const Weights<T>& weights, int first, int count, const Pair<T>* terms,
                  const T* start, Single<T>* sums) {
  // A short tile computes kResults results at once, which divides the padded number of results.
  constexpr int kResults = std::min(kLanes<T>, Vectors > 6 ? 1 : Vectors > 2 ? 2 : 4);
  const int results = weights.values.results, stride = weights.values.stride;
  const T* values = weights.values.at(0, first);
  const uint64_t* negative = weights.negative + weights.values.row(0, first);
  for (int r = 0; r < results; r += kResults, values += kResults * stride) {
    Vec<T> sum[kResults][Vectors];
    uint64_t signs[kResults];
    unrolled<kResults * Vectors>([&](auto i) { sum[i / Vectors][i % Vectors] = Vec<T>{}; });
    unrolled<kResults>([&](auto i) { signs[i] = negative[r + i] >> first % kChunk; });
    int64_t t = 0;
    do {
      unrolled<kResults>([&](auto i) __attribute__((always_inline)) {
        const T weight = values[i * stride + t];
        const Vec<T>* rows = terms[t].half[signs[i] & 1].rows;
        signs[i] >>= 1;
        unrolled<Vectors>([&](auto v) { sum[i][v] += weight * rows[v]; });
      });
    } while (++t < count);
    unrolled<kResults>([&](auto i) __attribute__((always_inline)) {
      finish(sum[i], start ? start + r + i : nullptr, sums[r + i]);
    });
  }
}

template <int Vectors, class T>
void split_block(const Weights<T>& weights, int first, int count, const Single<T>* terms,
                 const T* start, Pair<T>* sums) {
  const int results = weights.values.results, stride = weights.values.stride;
  const T* values = weights.values.at(0, first);
  const uint64_t* negative = weights.negative + weights.values.row(0, first);
  const uint64_t all = ~uint64_t{0} >> (kChunk - count);
  for (int r = 0; r < results; ++r, values += stride) {
    const uint64_t signs = negative[r] >> first % kChunk;
    unrolled<2>([&](auto half) __attribute__((always_inline)) {
      Vec<T> sum[Vectors];
      unrolled<Vectors>([&](auto v) { sum[v] = Vec<T>{}; });
      for (uint64_t bits = (half ? signs : ~signs) & all; bits; bits &= bits - 1) {
        const uint64_t t = static_cast<unsigned>(__builtin_ctzll(bits));
        const T weight = values[t];
        const Vec<T>* rows = terms[t].rows;
        unrolled<Vectors>([&](auto v) { sum[v] += weight * rows[v]; });
      }
      finish(sum, start ? start + r : nullptr, sums[r].half[half]);
    });
  }
}

template <int Vectors, class T>
void gradient_block(const uint64_t* negative, int shift, int count, const Pair<T>* terms,
                    int results, const Single<T>* singles, T* gradient, int stride) {
  for (int r = 0; r < results; ++r, gradient += stride) {
    Vec<T> single[Vectors];
    unrolled<Vectors>([&](auto v) { single[v] = singles[r].rows[v]; });
    uint64_t signs = negative[r] >> shift;
    const Pair<T>* term = terms;
    for (int t = 0; t < count; t += kLanes<T>) {
      const Vec<T> dots = lane_sums<T>([&](Vec<T>* products) __attribute__((always_inline)) {
        const Vec<T>* rows[kSegment<T>];
        unrolled<kSegment<T>>([&](auto i) {
          rows[i] = term[i].half[signs >> i & 1].rows;
          products[i] = single[0] * rows[i][0];
        });
        unrolled<(Vectors - 1) * kSegment<T>>([&](auto step) {
          constexpr int i = step % kSegment<T>, v = step / kSegment<T> + 1;
          products[i] += single[v] * rows[i][v];
        });
        term += kSegment<T>;
        signs >>= kSegment<T>;
      });
      store(gradient + t, load(gradient + t) + dots);
    }
  }
}

// Calls body(vectors as a constant, offset in the chunk, count) for each resident block of terms.
template <class Term, class Body>
MONOFAST_INLINE void for_blocks(Chunk chunk, int results, Body&& body) {
  checkpoint(int64_t{results} * chunk.count * kTileRows<float>);
  for_runs(0, chunk.count, resident_bytes() / sizeof(Term), [&](int offset, int count) {
    with_constant<kTileVectors>(chunk.vectors, [&](auto v) { body(v, offset, count); });
  });
}

}  // namespace

int resident_bytes() {
#ifdef _SC_LEVEL1_DCACHE_SIZE
  static const bool roomy = sysconf(_SC_LEVEL1_DCACHE_SIZE) >= 48 << 10;
  if (roomy) return 32 << 10;
#endif
  return 16 << 10;
}

template <class T>
void read_columns(const Window& from, T* columns, int64_t stride) {
  if (const T* data = direct<T>(from)) {
    return to_columns(data, from.width, from.rows, from.cols, columns, stride);
  }
  for_runs(0, from.cols, kChunk, [&](int col, int cols) {
    alignas(64) T converted[kTileRows<T> * kChunk];
    read_plain(from.part(0, from.rows, col, cols), converted, kChunk);
    to_columns(converted, kChunk, from.rows, cols, columns + col * stride, stride);
  });
}

template <class T>
void write_columns(const T* columns, const Window& to, int64_t stride) {
  for_runs(0, to.cols, kChunk, [&](int col, int cols) {
    const Window part = to.part(0, to.rows, col, cols);
    if (T* data = direct<T>(part)) {
      return from_columns(columns + col * stride, stride, to.rows, cols, data, to.width);
    }
    alignas(64) T unconverted[kTileRows<T> * kChunk];
    from_columns(columns + col * stride, stride, to.rows, cols, unconverted, kChunk);
    write_plain(unconverted, kChunk, part);
  });
}

template <class T>
void Chunked<T>::read(const Window& from, bool transposed) const {
  if (transposed) {
    return for_runs(0, terms, std::min(kChunk, kTileRows<T>), [&](int term, int count) {
      read_columns(from.part(term, count, 0, results), at(0, term), stride);
    });
  }
  for_runs(0, results, kLanes<T>, [&](int result, int rows) {
    for_runs(0, terms, kChunk, [&](int term, int count) {
      read_plain(from.part(result, rows, term, count), at(result, term), stride);
      std::fill(at(result + rows, term), at(result + kLanes<T>, term), T{});
    });
  });
}

template <class T>
void Chunked<T>::write(const Window& to, bool transposed) const {
  if (transposed) {
    return for_runs(0, terms, std::min(kChunk, kTileRows<T>), [&](int term, int count) {
      write_columns(at(0, term), to.part(term, count, 0, results), stride);
    });
  }
  for_runs(0, results, kLanes<T>, [&](int result, int rows) {
    for_runs(0, terms, kChunk, [&](int term, int count) {
      write_plain(at(result, term), stride, to.part(result, rows, term, count));
    });
  });
}

template <class T>
Weights<T>::Weights(Arena& arena, const Window& from, bool transposed)
    : values(arena, transposed ? from.cols : from.rows, transposed ? from.rows : from.cols),
      negative(arena.uninitialised<uint64_t>(values.storage() / values.stride)) {
  values.read(from, transposed);
  for_runs(0, values.terms, kChunk, [&](int term, int count) {
    const T* row = values.at(0, term);
    uint64_t* words = negative + values.row(0, term);
    for (int r = 0, end = round_up(values.results, kLanes<T>); r < end; ++r) {
      uint64_t word = 0;
      for (int t = 0; t < count; t += kLanes<T>) word |= bits_of<T>(load(row + t) < 0) << t;
      words[r] = word;
      row += values.stride;
    }
  });
}

template <class T>
void select_product(const Weights<T>& weights, Chunk chunk, const Pair<T>* terms, const T* start,
                    Single<T>* sums) {
  for_blocks<Pair<T>>(chunk, weights.values.results, [&](auto vectors, int offset, int count) {
    const int first = chunk.first + offset;
    select_block<vectors>(weights, first, count, terms + offset, first ? nullptr : start, sums);
  });
}

template <class T>
void split_product(const Weights<T>& weights, Chunk chunk, const Single<T>* terms, const T* start,
                   Pair<T>* sums) {
  for_blocks<Single<T>>(chunk, weights.values.results, [&](auto vectors, int offset, int count) {
    const int first = chunk.first + offset;
    split_block<vectors>(weights, first, count, terms + offset, first ? nullptr : start, sums);
  });
}

template <class T>
void add_weight_gradient(const Weights<T>& weights, Chunk chunk, const Pair<T>* terms, int first,
                         int count, const Single<T>* singles, const Chunked<T>& gradient) {
  const uint64_t* negative = weights.negative + weights.values.row(first, chunk.first);
  for_blocks<Pair<T>>(chunk, count, [&](auto vectors, int offset, int width) {
    gradient_block<vectors>(negative, offset, width, terms + offset, count, singles,
                            gradient.at(first, chunk.first + offset), gradient.stride);
  });
}

#define MONOFAST_INSTANTIATE(T)                                                                 \
  template struct Chunked<T>;                                                                   \
  template struct Weights<T>;                                                                   \
  template void read_columns(const Window&, T*, int64_t);                                       \
  template void write_columns(const T*, const Window&, int64_t);                                \
  template void select_product(const Weights<T>&, Chunk, const Pair<T>*, const T*, Single<T>*); \
  template void split_product(const Weights<T>&, Chunk, const Single<T>*, const T*, Pair<T>*);  \
  template void add_weight_gradient(const Weights<T>&, Chunk, const Pair<T>*, int, int,         \
                                    const Single<T>*, const Chunked<T>&);
MONOFAST_INSTANTIATE(float)
MONOFAST_INSTANTIATE(double)

}  // namespace monofast::MONOFAST_ISA::sign_switch
