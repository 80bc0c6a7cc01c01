// Compares layouts.h with NVIDIA's own description of the instructions, in CuTe. Runs on the host.
#include <cstdio>
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

#include "layouts.h"

int compared = 0, different = 0;

// A CuTe layout takes (lane, value) to an index. `step` is its values per element.
template <class Layout, class Index>
void compare(Layout layout, int step, Index ours) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < cute::size<1>(layout) / step; ++i) {
      ++compared;
      different += layout(lane, i * step) != ours(lane, i);
    }
  }
}

// CuTe numbers the cells of A[m, k], B[n, k] and C[m, n] by column.
template <class Instruction>
void compare_mma(int per_word) {
  using Traits = cute::MMA_Traits<Instruction>;
  compare(typename Traits::ALayout{}, 1, [&](int lane, int i) {
    const auto [m, k] = shim::mma_a(lane, i, per_word);
    return m + 16 * k;
  });
  compare(typename Traits::BLayout{}, 1, [&](int lane, int i) {
    const auto [k, n] = shim::mma_b(lane, i, per_word);
    return n + 8 * k;
  });
  compare(typename Traits::CLayout{}, 1, [&](int lane, int i) {
    const auto [m, n] = shim::mma_c(lane, i);
    return m + 16 * n;
  });
}

// CuTe numbers the bits of a copy, on the side of the source and of the destination.
template <class Instruction>
void compare_ldmatrix(bool transposed) {
  using Traits = cute::Copy_Traits<Instruction>;
  compare(typename Traits::DstLayout{}, 16, [&](int lane, int i) {
    const auto [from_lane, element] = shim::ldmatrix_source(lane, i, transposed);
    return typename Traits::SrcLayout{}(from_lane, 16 * element);
  });
}

int main() {
  compare_mma<cute::SM80_16x8x16_F32BF16BF16F32_TN>(2);
  compare_mma<cute::SM80_16x8x16_F32F16F16F32_TN>(2);
  compare_mma<cute::SM80_16x8x8_F32TF32TF32F32_TN>(1);
  compare_ldmatrix<cute::SM75_U32x4_LDSM_N>(false);
  compare_ldmatrix<cute::SM75_U16x8_LDSM_T>(true);
  printf("%d compared, %d different\n", compared, different);
}
