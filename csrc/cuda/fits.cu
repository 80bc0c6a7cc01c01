#include "cuda/chain.h"
#include "cuda/fits.h"

namespace monofast::cuda {
namespace {

// Past these widths, the gradient sums of all blocks no longer fit in the L2 cache. The Jacobian
// kernels have a higher limit, because they skip the rows that have no gradient.
constexpr int kWidestJacobian = 256;
constexpr int kWidestMlp = 128;
constexpr int kWidestEnd = 4096;  // inputs or outputs; shared memory usually runs out first
constexpr int kMostSwitchBlocks = blocks_in(256) * blocks_in(256);

// Plans for true float32, since TF32 needs less shared memory.
bool has_plan(int device, DType dtype, const SharedNeeds& needs) {
  return find_plan(device, dtype, false, needs, 1).has_value();
}

}  // namespace

bool fits(int device, DType dtype, const std::vector<int64_t>& widths, int n_features) {
  const int depth = static_cast<int>(widths.size()) - 1;
  // A single layer's Jacobian is its weight, so it needs no kernel.
  if (dtype == DType::kFloat64 || depth < (n_features ? 2 : 1) || depth > kMaxLayers) return false;
  for (int i = 0; i <= depth; ++i) {
    const bool end = depth > 1 && (i == 0 || i == depth);
    const int widest = end ? kWidestEnd : n_features ? kWidestJacobian : kWidestMlp;
    if (widths[i] < 1 || widths[i] > widest) return false;
  }
  Jacobian jacobian{{dtype, {}}, 1, n_features};
  for (int l = 0; l < depth; ++l) {
    jacobian.network.layers.push_back(
        {static_cast<int>(widths[l]), static_cast<int>(widths[l + 1])});
  }
  // The MLP's forward kernel needs less than its backward.
  if (n_features == 0) return has_plan(device, dtype, mlp_backward_needs(jacobian.network));
  return has_plan(device, dtype, jacobian_forward_needs(jacobian)) &&
         has_plan(device, dtype, jacobian_backward_needs(jacobian));
}

bool fits_switch(int device, DType dtype, int64_t in, int64_t out) {
  if (dtype == DType::kFloat64 || std::max(in, out) > kWidestEnd) return false;
  const int wide = static_cast<int>(std::max(in, out)),
            narrow = static_cast<int>(std::min(in, out));
  // Both kinds of switch must fit, so assume that the pair of tiles is on the wider side.
  return blocks_in(wide) * blocks_in(narrow) <= kMostSwitchBlocks &&
         has_plan(device, dtype, switch_needs(dtype, wide, narrow, false));
}

}  // namespace monofast::cuda
