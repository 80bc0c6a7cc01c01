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

  // Null outside the view.
  template <class T>
  MONOFAST_DEVICE T* find(int row, int column) const {
    if (row >= rows || column >= columns) return nullptr;
    const int outer = transposed ? column : row, inner = transposed ? row : column;
    return static_cast<T*>(data) + int64_t{outer} * stride + (selection ? selection[inner] : inner);
  }
};

// Matrices cut into 16 x 16 blocks, which are numbered by matrix, then row, then column.
struct BlockList {
  int count = 0;
  int first_block[2 * kMaxLayers + 1] = {};
  Matrix matrices[2 * kMaxLayers];

  // Returns the number of the matrix's first block, or -1 if it has no data.
  int add(const Matrix& matrix) {
    if (!matrix.data) return -1;
    matrices[count] = matrix;
    first_block[count + 1] = blocks() + blocks_in(matrix.rows) * blocks_in(matrix.columns);
    return first_block[count++];
  }
  MONOFAST_HOST_DEVICE int blocks() const { return first_block[count]; }

  // Null in the padding, and past the last block.
  template <class T>
  MONOFAST_DEVICE T* find(int block, Cell cell) const {
    if (block >= blocks()) return nullptr;
    int i = 0;
    while (block >= first_block[i + 1]) ++i;
    const int index = block - first_block[i], per_row = blocks_in(matrices[i].columns);
    return matrices[i].find<T>(index / per_row * kBlock + cell.row,
                               index % per_row * kBlock + cell.column);
  }
};

struct Packed {
  uint4* weights;
  float4* biases;
};

// Packing pads, transposes, gathers and orders the weights once per call, so that the main kernel
// reads them with aligned, coalesced loads and no bounds checks.
struct Packing {
  BlockList weights;
  BlockList biases;  // packed for Float32, whatever the arithmetic
  Packed packed;
  // Results that are zero, or zero wherever no later kernel writes.
  int cleared_count = 0;
  struct {
    void* data;
    int size;
  } cleared[kMaxLayers + 1];

  MONOFAST_HOST_DEVICE int weight_blocks() const { return weights.blocks() + kReadAheadBlocks; }

  void clear(void* data, int size) {
    if (data) cleared[cleared_count++] = {data, size};
  }
};

// Makes room in `scratch` for the packed weights.
inline void reserve_packed(Scratch& scratch, Packing& packing, DType dtype) {
  const int per_block =
      dtype == DType::kFloat32 ? kVectorsPerBlock<float> : kVectorsPerBlock<uint16_t>;
  scratch.reserve(packing.packed.weights, packing.weight_blocks() * per_block);
  scratch.reserve(packing.packed.biases, packing.biases.blocks() * kVectorsPerBlock<float>);
}

void pack(const Context& context, DType dtype, const Packing& packing);

}  // namespace monofast::cuda
