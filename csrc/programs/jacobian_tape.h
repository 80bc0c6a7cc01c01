// What the partials and the hinge keep from the forward pass for the backward pass.
#pragma once

#include "jobs/network.h"
#include "programs/workspace.h"

namespace monofast {

// One bit per hidden unit and row.
inline void place_masks(Workspace& tape, Jacobian& jacobian) {
  const int64_t words = saved_rows(jacobian.rows) * jacobian.network.mask_words();
  jacobian.masks = tape.take<uint64_t>(words, DType::kInt64);
}

// The masks, and one flag per constraint and row.
inline void place_masks_and_flags(Workspace& tape, Jacobian& jacobian, Constraints& constraints) {
  place_masks(tape, jacobian);
  constraints.active =
      tape.take<uint8_t>(saved_rows(jacobian.rows) * constraints.count, DType::kUInt8);
}

}  // namespace monofast
