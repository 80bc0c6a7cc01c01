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

bool fits_switch(int device, DType dtype, int64_t in, int64_t out);

// What each kernel needs in shared memory, defined beside it.
struct SharedNeeds;
SharedNeeds jacobian_forward_needs(const Jacobian& jacobian);
SharedNeeds jacobian_backward_needs(const Jacobian& jacobian);
SharedNeeds mlp_backward_needs(const Network& network);
SharedNeeds switch_needs(DType dtype, int in, int out, bool on_output);

}  // namespace monofast::cuda
