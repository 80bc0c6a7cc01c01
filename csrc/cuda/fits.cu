#include "cuda/chain.h"
#include "cuda/fits.h"

namespace monofast::cuda {
namespace {

// Past these widths, each block's gradient sums outgrow its share of the L2 cache. The Jacobian
// kernels hold out longer, because they skip the rows that have no gradient.
constexpr int kWidestJacobian = 256;
constexpr int kWidestMlp = 128;
constexpr int kWidestEnd = 4096;  // inputs or outputs; shared memory binds first

}  // namespace

bool fits(int device, DType dtype, const std::vector<int64_t>& widths, int n_features) {
  const int depth = static_cast<int>(widths.size()) - 1;
  // A single layer's Jacobian is its weight, which takes no kernel.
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
  // TF32 needs less than float32, and the MLP's forward kernel less than its backward.
  const auto fit = [&](const SharedNeeds& needs) {
    return find_plan(device, dtype, false, needs, 1).has_value();
  };
  if (n_features == 0) return fit(mlp_backward_needs(jacobian.network));
  return fit(jacobian_forward_needs(jacobian)) && fit(jacobian_backward_needs(jacobian));
}

}  // namespace monofast::cuda
