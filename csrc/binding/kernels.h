// The entry points that every native module has.
#pragma once

#include "binding/switch_tower.h"
#include "binding/term.h"

namespace monofast::binding {

inline void bind_kernels(py::module_& module) {
  initialise();
  bind_network(module);
  bind_constraint(module);
  bind_term(module);
  bind_switch(module);
  bind_switch_tower(module);
}

}  // namespace monofast::binding
