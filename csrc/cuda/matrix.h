// Views of the caller's weights and gradients, and the launch that packs weights for the tile code.
#pragma once

#include "cuda/runtime.h"
#include "cuda/tile.h"

namespace monofast::cuda {

constexpr int kMaxLayers = 16;  // kernel parameters describe every layer

struct Matrix {
  void* data;
  int rows, columns;                   // of the view
  int stride;                          // of the array
  bool transposed = false;             // the view's rows are the array's columns
  const int32_t* selection = nullptr;  // the array's columns in the view; null for all

  static Matrix whole(const void* data, int rows, int columns) {
    return {const_cast<void*>(data), rows, columns, columns};
  }
  Matrix transpose() const { return {data, columns, rows, stride, !transposed, selection}; }

  MONOFAST_HOST_DEVICE int blocks() const { return blocks_in(rows) * blocks_in(columns); }

  // A cell of one of the view's 16 x 16 blocks, which are numbered by row, then column. Null in the
  // padding.
  template <class T>
  MONOFAST_DEVICE T* find(int block, Cell cell) const {
    const int row = block / blocks_in(columns) * kBlock + cell.row;
    const int column = block % blocks_in(columns) * kBlock + cell.column;
    if (row >= rows || column >= columns) return nullptr;
    const int outer = transposed ? column : row, inner = transposed ? row : column;
    return static_cast<T*>(data) + int64_t{outer} * stride + (selection ? selection[inner] : inner);
  }
};

// A list of matrices whose blocks are numbered consecutively.
struct BlockList {
  int count = 0;
  int first_block[2 * kMaxLayers + 1] = {};
  Matrix matrices[2 * kMaxLayers];

  // Returns the number of the matrix's first block, or -1 if it has no data.
  int add(const Matrix& matrix) {
    if (!matrix.data) return -1;
    matrices[count] = matrix;
    first_block[count + 1] = blocks() + matrix.blocks();
    return first_block[count++];
  }
  MONOFAST_HOST_DEVICE int blocks() const { return first_block[count]; }

  // Null in the padding.
  template <class T>
  MONOFAST_DEVICE T* find(int block, Cell cell) const {
    int i = 0;
    while (block >= first_block[i + 1]) ++i;
    return matrices[i].find<T>(block - first_block[i], cell);
  }
};

struct Packed {
  uint4* weights;
  float4* biases;
};

constexpr int kSignWords = kBlockSize / 32;  // per block

// Packing pads, transposes, gathers and orders the weights once per call, so that the main kernel
// reads them with aligned, coalesced loads and no bounds checks.
struct Packing {
  BlockList weights;
  BlockList biases;  // packed for Float32, whatever the arithmetic
  Packed packed;
  // `signs` records where this matrix is negative: a byte per block and lane, with a bit for each
  // outer_cell.
  Matrix signed_matrix{};
  uint32_t* signs;
  // Results that the packing kernel fills with zeros. A later kernel may overwrite part of one.
  int cleared_count = 0;
  struct {
    void* data;
    int size;
  } cleared[kMaxLayers + 1];

  void clear(void* data, int size) {
    if (data) cleared[cleared_count++] = {data, size};
  }
};

// Adds the packed arrays to `scratch`, allocates it, and launches the kernel that fills them.
void pack(const Context& context, DType dtype, Packing& packing, Scratch scratch = {});

}  // namespace monofast::cuda
