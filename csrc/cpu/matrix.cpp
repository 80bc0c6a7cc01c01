#include "cpu/matrix.h"

#include "cpu/shuffle.h"

namespace monofast::MONOFAST_ISA {
namespace {

// Rows copied together: a cache line's worth keeps a transposing copy inside the L1 cache.
constexpr int kCopyRows = 16;

// Calls element(matrix element, index into the array, dtype) over rows [begin, end), or, where
// both sides are contiguous and of the acc type, vector(matrix pointer, array pointer) for whole
// vectors.
template <class T, class Element, class Vector>
MONOFAST_INLINE void zip(const Array array, const Matrix<T> matrix, int begin, int end,
                         Element&& element, Vector&& vector) {
  const int64_t step = array.col_stride;
  const DType dtype = sizeof(T) == 8 ? DType::kFloat64 : array.dtype;
  const bool acc = dtype == acc_dtype(dtype), contiguous = step == 1 && !array.col_index;
  for_runs(0, array.cols, kPanel<T>, [&](int first, int count) {
    for (int r = begin; r < end; ++r) {
      T* __restrict row = matrix.at(r, first);
      const int64_t start =
          array.offset + (array.row_index ? array.row_index[r] : r) * array.row_stride;
      if (array.col_index && acc) {
        const int32_t* cols = array.col_index + first;
        for (int j = 0; j < count; ++j) element(row[j], start + cols[j] * step, DType::kFloat32);
      } else if (array.col_index || !(acc || contiguous)) {
#pragma GCC unroll 1
        for (int j = 0; j < count; ++j) {
          const int col = array.col_index ? array.col_index[first + j] : first + j;
          element(row[j], start + col * step, dtype);
        }
      } else if (dtype == DType::kBFloat16) {
        for (int j = 0; j < count; ++j) element(row[j], start + first + j, DType::kBFloat16);
      } else if (dtype == DType::kFloat16) {
        for (int j = 0; j < count; ++j) element(row[j], start + first + j, DType::kFloat16);
      } else if (contiguous && count >= kLanes<T>) {
        T* data = static_cast<T*>(array.data) + start + first;
        // The last vector overlaps the one before it.
        for (int j = 0; j < count; j += kLanes<T>) {
          const int col = std::min(j, count - kLanes<T>);
          vector(row + col, data + col);
        }
      } else {
        for (int j = 0; j < count; ++j)
          element(row[j], start + (first + j) * step, DType::kFloat32);
      }
    }
  });
}

// Calls body(read), where read(i) is the vector of the array's elements from the ith on.
template <class T, class Body>
MONOFAST_INLINE void with_reader(const Array& array, Body&& body) {
  const void* data = array.data;
  if constexpr (std::is_same_v<T, float>) {
    typedef uint16_t Halves __attribute__((vector_size(kVectorBytes / 2), aligned(2)));
    const uint16_t* halves = static_cast<const uint16_t*>(data);
    if (array.dtype == DType::kBFloat16) {
      return body([=](int64_t i) {
        const Halves bits = *reinterpret_cast<const Halves*>(halves + i);
        return (Vec<T>)(__builtin_convertvector(bits, Vec<uint32_t>) << 16);
      });
    }
    if (array.dtype == DType::kFloat16) {
      return body([=](int64_t i) {
        T values[kLanes<T>];
        for (int j = 0; j < kLanes<T>; ++j) values[j] = from_float16(halves[i + j]);
        return load(values);
      });
    }
  }
  body([=](int64_t i) { return load(static_cast<const T*>(data) + i); });
}

}  // namespace

template <class T>
void read_rows(const Array& from, const Matrix<T>& to, int begin, int end) {
  constexpr int n = kLanes<T>;
  if (const int tail = from.cols % n) {
    for (int r = begin; r < end; ++r) store(to.at(r, from.cols - tail), Vec<T>{});
  }
  const auto copy = [data = from.data](const Array& part, const Matrix<T>& into, int top,
                                       int bottom) {
    zip(
        part, into, top, bottom,
        [data](T& element, int64_t i, DType dtype) { element = read_element<T>(data, dtype, i); },
        [](T* row, const T* values) { store(row, load(values)); });
  };
  const bool transposing = from.row_stride == 1 && !from.row_index && !from.col_index;
  if (!transposing || end - begin < n || from.cols < n) return copy(from, to, begin, end);

  const int whole = from.cols / n * n;
  for (int col = 0; col < whole; col += n) {
    for (int r = begin; r < end; r += n) {
      const int top = std::min(r, end - n);  // the last square overlaps the one before it
      with_reader<T>(from, [&](auto read) __attribute__((always_inline)) {
        store_transposed(to.at(top, col), to.row_stride, [&](int i) __attribute__((always_inline)) {
          return read(from.index(top, col + i));
        });
      });
    }
  }
  for (int col = whole; col < from.cols; ++col) {
    for (int r = begin; r < end; ++r)
      *to.at(r, col) = read_element<T>(from.data, from.dtype, from.index(r, col));
  }
}

template <class T>
void write_rows(const Matrix<T>& from, const Array& to, int begin, int end) {
  zip(
      to, from, begin, end,
      [data = to.data](T& element, int64_t i, DType dtype) {
        write_element(data, dtype, i, element);
      },
      [](const T* row, T* values) { store(values, load(row)); });
}

template <class T>
Matrix<T> pack(const Context& context, Arena& arena, const Array& from) {
  const auto to = Matrix<T>::uninitialised(arena, from.rows, from.cols);
  Tasks(from.rows, int64_t{kCopyCost} * from.cols, context.threads)
      .run(context, [&](int, int begin, int end) {
        for_runs(begin, end, kCopyRows, [&](int top, int rows) {
          checkpoint(int64_t{kCopyCost} * rows * from.cols);
          read_rows(from, to, top, top + rows);
        });
      });
  return to;
}

template <class T>
bool all_finite(const Matrix<T>& matrix) {
  Flags<T> bad{};
  for_runs(0, matrix.cols, kPanel<T>, [&](int first, int count) {
    for (int r = 0; r < matrix.rows; ++r) {
      const T* row = matrix.at(r, first);
      for (int j = 0; j < count; j += kLanes<T>) bad |= load(row + j) * 0 != 0;
    }
  });
  return bits_of<T>(bad) == 0;
}

template <class T>
void write_sum(const Context& context, const std::vector<Matrix<T>>& parts, const Array& to) {
  const Matrix<T> total = parts[0];
  Tasks(to.rows, int64_t{kCopyCost} * to.cols * parts.size(), context.threads)
      .run(context, [&](int, int begin, int end) {
        for_runs(begin, end, kCopyRows, [&](int top, int rows) {
          checkpoint(int64_t{kCopyCost} * rows * to.cols);
          for (size_t i = 1; i < parts.size(); ++i) {
            for_runs(0, to.cols, kPanel<T>, [&](int first, int cols) {
              for (int r = top; r < top + rows; ++r) {
                T* sum = total.at(r, first);
                const T* row = parts[i].at(r, first);
                for (int j = 0; j < cols; j += kLanes<T>)
                  store(sum + j, load(sum + j) + load(row + j));
              }
            });
          }
          write_rows(total, to, top, top + rows);
        });
      });
}

#define MONOFAST_INSTANTIATE(T)                                       \
  template void read_rows(const Array&, const Matrix<T>&, int, int);  \
  template void write_rows(const Matrix<T>&, const Array&, int, int); \
  template Matrix<T> pack<T>(const Context&, Arena&, const Array&);   \
  template bool all_finite(const Matrix<T>&);                         \
  template void write_sum(const Context&, const std::vector<Matrix<T>>&, const Array&);
MONOFAST_INSTANTIATE(float)
MONOFAST_INSTANTIATE(double)

}  // namespace monofast::MONOFAST_ISA
