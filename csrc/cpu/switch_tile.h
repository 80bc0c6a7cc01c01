// The sign switch's tile of rows, and the three products on it.
//
// Rows run across the vector lanes, so a weight is one scalar and its sign merely picks an
// address: each weight costs one multiply-add, where the formula as written costs two. One side of
// the layer holds a Single per feature, and the side with the activation a Pair, one half for W+
// and one for W-. The two switches use the same products with the sides exchanged.
#pragma once

#include "cpu/matrix.h"

namespace monofast::MONOFAST_ISA::sign_switch {

// Enough independent sums to hide the latency of a multiply-add.
constexpr int kTileVectors = 8;
template <class T>
constexpr int kTileRows = kTileVectors * kLanes<T>;
// Products take their terms in chunks of this many features: one word of signs.
constexpr int kChunk = 64;

// One feature of a tile's rows.
template <class T>
struct Single {
  Vec<T> rows[kTileVectors];
};

template <class T>
struct Pair {
  Single<T> half[2];
};

// A rectangle of a job's contiguous array.
struct Window {
  void* data;
  DType dtype;
  int64_t width, top;
  int rows, left, cols;

  Array array() const {
    Array array = Array::of(data, dtype, rows, static_cast<int>(width), top);
    array.cols = cols;
    array.offset += left;
    return array;
  }

  Window part(int row, int row_count, int col, int col_count) const {
    return {data, dtype, width, top + row, row_count, left + col, col_count};
  }
};

// Moves column j of a window, of at most kTileRows rows, to or from the vectors that start at
// `columns + j * stride`. Reading pads rows and columns to whole vectors with zeros.
template <class T>
void read_columns(const Window& from, T* columns, int64_t stride = kTileRows<T>);
template <class T>
void write_columns(const T* columns, const Window& to, int64_t stride = kTileRows<T>);

// A matrix [results, terms], stored chunk by chunk of terms so that a product reads it in order.
template <class T>
struct Chunked {
  T* data = nullptr;
  int results = 0, terms = 0, stride = 0;

  Chunked() = default;
  Chunked(Arena& arena, int results, int terms)
      : results(results), terms(terms), stride(std::min(kChunk, round_up(terms, kLanes<T>))) {
    data = arena.uninitialised<T>(storage());
  }

  int64_t storage() const { return row(0, round_up(terms, kChunk)) * stride; }
  // The place of a result's chunk among all chunks.
  int64_t row(int result, int term) const {
    return int64_t{term / kChunk} * round_up(results, kLanes<T>) + result;
  }
  T* at(int result, int term) const { return data + row(result, term) * stride + term % kChunk; }

  // `transposed` says that the window is [terms, results].
  void read(const Window& from, bool transposed) const;
  void write(const Window& to, bool transposed) const;
};

template <class T>
struct Weights {
  Chunked<T> values;
  uint64_t* negative = nullptr;  // one word per row of `values`

  Weights() = default;
  Weights(Arena& arena, const Window& from, bool transposed);
};

// Every multiply-add loads a term, so the terms must stay in the L1 cache with room to spare. A
// product therefore sums them in blocks of this many bytes, and then adds up the blocks.
int resident_bytes();

// One chunk of a product's terms, [first, first + count), on `vectors` vectors of rows.
struct Chunk {
  int first, count, vectors;
};

// In the next two, `terms` holds just the chunk, and the first chunk starts the sums from `start`,
// one number per result. Every row adds the same terms in the same order.

// sums[r] += weights[r, t] * (the half of terms[t] for that weight's sign)
template <class T>
void select_product(const Weights<T>& weights, Chunk chunk, const Pair<T>* terms, const T* start,
                    Single<T>* sums);

// (the half of sums[r] for that weight's sign) += weights[r, t] * terms[t]
template <class T>
void split_product(const Weights<T>& weights, Chunk chunk, const Single<T>* terms, const T* start,
                   Pair<T>* sums);

// gradient[r, t] += singles[r - first] . (the half of terms[t] for the sign of weights[r, t]), for
// the results r in [first, first + count). `terms` is readable to a whole number of kLanes.
template <class T>
void add_weight_gradient(const Weights<T>& weights, Chunk chunk, const Pair<T>* terms, int first,
                         int count, const Single<T>* singles, const Chunked<T>& gradient);

}  // namespace monofast::MONOFAST_ISA::sign_switch
