#include "cpu/multiply.h"

#include "cpu/shuffle.h"

namespace monofast::MONOFAST_ISA {
namespace {

// c = a b + addend over at most kBlock terms and one strip of columns.
template <class T>
struct Block {
  int rows, depth;
  const T* a;
  int64_t a_row, a_term;  // strides
  const T* b;
  int64_t b_term;
  T* c;
  int64_t c_row;
  const T* addend;  // or null
  int64_t addend_row;
};

template <int Vectors, class T>
MONOFAST_INLINE void finish_row(const Block<T>& block, int row, int col, Vec<T> (&sum)[Vectors]) {
  if (block.addend) {
    const T* addend = block.addend + row * block.addend_row + col;
    unrolled<Vectors>([&](auto v) { sum[v] += load(addend + v * kLanes<T>); });
  }
  T* c = block.c + row * block.c_row + col;
  unrolled<Vectors>([&](auto v) { store(c + v * kLanes<T>, sum[v]); });
}

// Register tiles of Rows x Vectors from `row` on, then smaller ones for the rows left over.
template <int Rows, int Vectors, class T>
void dense_tiles(const Block<T>& block, int row, int col) {
  for (; row + Rows <= block.rows; row += Rows) {
    Vec<T> sum[Rows][Vectors];
    unrolled<Rows * Vectors>([&](auto i) { sum[i / Vectors][i % Vectors] = Vec<T>{}; });
    const T* a = block.a + row * block.a_row;
    const T* b = block.b + col;
    int terms = block.depth;
    do {
      Vec<T> right[Vectors];
      unrolled<Vectors>([&](auto v) { right[v] = load(b + v * kLanes<T>); });
      unrolled<Rows>([&](auto r) __attribute__((always_inline)) {
        const T left = a[r * block.a_row];
        unrolled<Vectors>([&](auto v) { sum[r][v] += left * right[v]; });
      });
      a += block.a_term;
      b += block.b_term;
    } while (--terms);
    unrolled<Rows>([&](auto r)
                       __attribute__((always_inline)) { finish_row(block, row + r, col, sum[r]); });
  }
  if constexpr (Rows > 1) dense_tiles<(Rows > 4 ? 4 : 1), Vectors>(block, row, col);
}

template <class T>
void dense_block(const Block<T>& block, int vectors) {
  constexpr int kWidest = kRegisters == 32 ? 4 : 3, kSums = kRegisters * 3 / 4;
  for (int done = 0; done < vectors;) {
    // Equal widths avoid a last tile of one vector, which needs a load for every multiply-add.
    const int width = ceil_div(vectors - done, ceil_div(vectors - done, kWidest));
    with_constant<kWidest>(
        width, [&](auto v) { dense_tiles<std::min(8, kSums / v), v>(block, 0, done * kLanes<T>); });
    done += width;
  }
}

template <int Vectors, class T>
void sparse_rows(const Block<T>& block, const uint64_t* nonzero) {
  const int64_t a_term = block.a_term, b_term = block.b_term;
  for (int row = 0; row < block.rows; ++row) {
    Vec<T> sum[Vectors];
    unrolled<Vectors>([&](auto v) { sum[v] = Vec<T>{}; });
    const T* a = block.a + row * block.a_row;
    for (uint64_t bits = nonzero[row]; bits; bits &= bits - 1) {
      const int64_t k = __builtin_ctzll(bits);
      const T left = a[k * a_term];
      const T* b = block.b + k * b_term;
      unrolled<Vectors>([&](auto v) { sum[v] += left * load(b + v * kLanes<T>); });
    }
    finish_row(block, row, 0, sum);
  }
}

// The mask words of a block's rows, and how many of their bits are set.
struct BlockBits {
  uint64_t words[kBlock];
  int count = 0;

  BlockBits(Bits bits, int top, int rows, int col) {
    for (int r = 0; r < kBlock; ++r) words[r] = r < rows ? bits.at(top + r, col) : 0;
    for (uint64_t word : words) count += __builtin_popcountll(word);
  }

  // Swaps the off-diagonal quarters of squares of side 64, 32, ..., 2.
  void transpose() {
    uint64_t low = 0xffffffff;
    unrolled<6>([&](auto level) {
      constexpr int half = 32 >> level;
      for (int square = 0; square < kBlock; square += 2 * half) {
        for (int r = square; r < square + half; ++r) {
          const uint64_t swapped = ((words[r] >> half) ^ words[r + half]) & low;
          words[r] ^= swapped << half;
          words[r + half] ^= swapped;
        }
      }
      low ^= low << (half / 2);
    });
  }
};

// Compares the two kernels' cycles on a core with two loads and two multiply-adds per cycle. A
// sparse term waits four cycles for the one before it, and each row ends on a mispredicted branch.
bool sparse_is_faster(int nonzeros, int rows, int depth, int vectors) {
  return nonzeros * std::max(9, vectors + 2) + 24 * rows < rows * depth * vectors;
}

template <class T>
void multiply_block(const Block<T>& block, int cols, const BlockBits* nonzero) {
  const int vectors = ceil_div(cols, kLanes<T>);
  if (nonzero && sparse_is_faster(nonzero->count, block.rows, block.depth, vectors)) {
    with_constant<kStripVectors>(vectors, [&](auto v) { sparse_rows<v>(block, nonzero->words); });
  } else {
    dense_block(block, vectors);
  }
}

// Narrower products are faster dense even when half the terms are zero.
template <class T>
bool may_be_sparse(Bits nonzero, const Matrix<T>& b) {
  return nonzero.words && b.cols > 4 * kLanes<T>;
}

// The products of kSegment rows of `a` from `top` on with one row of `b`, still to be summed across
// the lanes. Rows past the end of `a` repeat its last.
template <class T>
MONOFAST_INLINE void dot_rows(const Matrix<T>& a, int top, const Matrix<T>& b, int row,
                              Vec<T>* sums) {
  int64_t offsets[kSegment<T>];
  unrolled<kSegment<T>>([&](auto i) {
    offsets[i] = std::min(top + i, a.rows - 1) * a.row_stride;
    sums[i] = Vec<T>{};
  });
  for_runs(0, top < a.rows ? a.cols : 0, kPanel<T>,
           [&](int first, int terms) __attribute__((always_inline)) {
             const T *left = a.at(0, first), *right = b.at(row, first);
             int k = 0;
             for (; k + kLanes<T> <= terms; k += kLanes<T>) {
               unrolled<kSegment<T>>(
                   [&](auto i) { sums[i] += load(left + offsets[i] + k) * load(right + k); });
             }
             if (k == terms) return;
             unrolled<kSegment<T>>([&](auto i) __attribute__((always_inline)) {
               sums[i] += load_first(left + offsets[i] + k, terms - k) * load(right + k);
             });
           });
}

}  // namespace

template <class T>
void multiply_dots(const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c,
                   const Matrix<T>& bias) {
  for_runs(0, a.rows, kLanes<T>, [&](int top, int rows) {
    checkpoint(int64_t{kLanes<T>} * b.rows * b.cols);
    T* results = c.at(top, 0);
    for (int r = 0; r < rows; ++r) store(results + r * c.row_stride, Vec<T>{});  // the padding
    for (int col = 0; col < b.rows; ++col) {
      int next = top;
      Vec<T> dots = lane_sums<T>([&](Vec<T>* sums) __attribute__((always_inline)) {
        dot_rows(a, std::exchange(next, next + kSegment<T>), b, col, sums);
      });
      if (bias.data) dots += bias.data[col];
      for (int r = 0; r < rows; ++r) results[r * c.row_stride + col] = dots[r];
    }
  });
}

template <class T>
void multiply(const Matrix<T>& a, Bits nonzero, const Matrix<T>& b, const Matrix<T>& c,
              const Matrix<T>& addend) {
  for_runs(0, b.cols, kStrip<T>, [&](int col, int cols) {
    for_runs(0, b.rows, kBlock, [&](int k, int depth) {
      checkpoint(int64_t{a.rows} * depth * kStrip<T>);
      const Matrix<T>& before = k == 0 ? addend : c;
      for_runs(0, a.rows, kBlock, [&](int row, int rows) {
        const Block<T> block{rows,
                             depth,
                             a.at(row, k),
                             a.row_stride,
                             1,
                             b.at(k, col),
                             b.row_stride,
                             c.at(row, col),
                             c.row_stride,
                             before.data ? before.at(row, col) : nullptr,
                             before.row_stride};
        if (!may_be_sparse(nonzero, b)) return multiply_block(block, cols, nullptr);
        const BlockBits bits(nonzero, row, rows, k);
        multiply_block(block, cols, &bits);
      });
    });
  });
}

template <class T>
void add_outer_products(const Matrix<T>& a, Bits nonzero, const Matrix<T>& b, const Matrix<T>& c) {
  for_runs(0, a.cols, kBlock, [&](int row, int rows) {
    for_runs(0, a.rows, kBlock, [&](int k, int depth) {
      checkpoint(int64_t{rows} * depth * b.cols);
      const auto all_strips = [&](const BlockBits* bits) {
        for_runs(0, b.cols, kStrip<T>, [&](int col, int cols) {
          T* sum = c.at(row, col);
          multiply_block<T>({rows, depth, a.at(k, row), 1, a.row_stride, b.at(k, col), b.row_stride,
                             sum, c.row_stride, sum, c.row_stride},
                            cols, bits);
        });
      };
      if (!may_be_sparse(nonzero, b)) return all_strips(nullptr);
      BlockBits bits(nonzero, k, depth, row);
      bits.transpose();
      all_strips(&bits);
    });
  });
}

template <class T>
void add_rows(const Matrix<T>& b, const Matrix<T>& c) {
  const T one = 1;
  add_outer_products(Matrix<T>::view(&one, b.rows, 1, 0), {}, b, c);
}

#define MONOFAST_INSTANTIATE(M)                                         \
  template void multiply(const M&, Bits, const M&, const M&, const M&); \
  template void multiply_dots(const M&, const M&, const M&, const M&);  \
  template void add_outer_products(const M&, Bits, const M&, const M&); \
  template void add_rows(const M&, const M&);
MONOFAST_INSTANTIATE(Matrix<float>)
MONOFAST_INSTANTIATE(Matrix<double>)

}  // namespace monofast::MONOFAST_ISA
