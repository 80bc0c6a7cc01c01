// Jobs on the first layer of a SwitchMLP, whose matrix is, as `signed_weight` in
// monofast/ops/switch/reference.py defines it, each weight times a factor.
#pragma once

#include "jobs/context.h"

namespace monofast {

struct SignedWeight {
  DType dtype;
  int in, out;
  const void* weight;     // [out, in]
  const void* log_scale;  // [in]
  const int32_t* signs;   // [in]: -1, 0 or +1
  double rate, offset, constrained_scale, free_scale;
};

struct SignedWeightForward {
  SignedWeight layer;
  void* matrix;  // [out, in]
};

struct SignedWeightBackward {
  SignedWeight layer;
  const void* upstream;  // [out, in]
  void* grad_weight;     // [out, in] or null
  void* grad_log_scale;  // [in] or null
};

}  // namespace monofast
