// The sign switch's forward pass on too few rows to fill a vector.
#pragma once

#include "cpu/switch_tile.h"
#include "jobs/switch.h"

namespace monofast::MONOFAST_ISA::sign_switch {

template <class T>
bool has_few_rows(const Switch& layer) {
  return !layer.saved && layer.rows <= std::min(layer.out, kLanes<T> / 2);
}

// Here the vector lanes hold outputs, whereas in a tile they hold rows. Every output adds the same
// terms in the same order as in a tile, so a row's result still does not depend on its batch.
template <class T>
void forward_few_rows(const Context& context, const SwitchForward& job);

}  // namespace monofast::MONOFAST_ISA::sign_switch
