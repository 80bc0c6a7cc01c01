// The entry points that every native module has.
#pragma once

#include "binding/lagrangian.h"
#include "binding/switch.h"

namespace monofast::binding {

inline void bind_kernels(py::module_& module) {
  initialise();
  bind_network(module);
  bind_mlp(module);
  bind_dual(module);
  bind_lagrangian(module);
  bind_switch(module);
}

}  // namespace monofast::binding
