// Which jobs the kernels take. The rest go to torch's matrix products.
#pragma once

#include <string>
#include <vector>

#include "jobs/network.h"

namespace monofast::cuda {

// Why the kernels cannot run on `device`; empty if they can.
std::string unusable(int device);

// `widths` runs from the inputs to the outputs; `n_features` is 0 for the MLP jobs.
bool fits(int device, DType dtype, const std::vector<int64_t>& widths, int n_features);

// What each kernel needs in shared memory, defined beside it.
struct SharedNeeds;
SharedNeeds jacobian_forward_needs(const Jacobian& jacobian);
SharedNeeds jacobian_backward_needs(const Jacobian& jacobian);
SharedNeeds mlp_backward_needs(const Network& network);

}  // namespace monofast::cuda
