// Which lane holds which element of a tensor-core operand. layouts_check.cu compares each of these
// with NVIDIA's CuTe.
#pragma once

namespace shim {

struct Position {
  int row, column;
};

// `i` counts a lane's elements across its registers, of which each holds `per_word`.
constexpr Position mma_a(int lane, int i, int per_word) {
  const int word = i / per_word;
  return {lane / 4 + 8 * (word % 2), (4 * (word / 2) + lane % 4) * per_word + i % per_word};
}

// The row is the index that is summed over.
constexpr Position mma_b(int lane, int i, int per_word) {
  return {(4 * (i / per_word) + lane % 4) * per_word + i % per_word, lane / 4};
}

constexpr Position mma_c(int lane, int i) {
  return {lane / 4 + 8 * (i / 2), 2 * (lane % 4) + i % 2};
}

// The source of a lane's 16-bit element `i` in ldmatrix.x4. The row is the lane that gave the
// address, and the column counts elements from there.
constexpr Position ldmatrix_source(int lane, int i, bool transposed) {
  const int across = 2 * (lane % 4) + i % 2, down = lane / 4;
  return {8 * (i / 2) + (transposed ? across : down), transposed ? down : across};
}

}  // namespace shim
