// monofast._cpu
#include <algorithm>

#include "binding/kernels.h"
#include "cpu/dispatch.h"

PYBIND11_MODULE(_cpu, module) {
  using namespace monofast;
  binding::bind_kernels(module);

  module.def("ordinary_widths", binding::ordinary_widths);
  module.def("instruction_sets", instruction_sets);
  module.def("instruction_set", [] { return instruction_sets()[chosen_set]; });
  module.def("use_instruction_set", [](const std::string& name) {
    const auto sets = instruction_sets();
    const auto found = std::find(sets.begin(), sets.end(), name);
    binding::require(found != sets.end(), name.c_str(),
                     "is not an instruction set of this machine");
    chosen_set = found - sets.begin();
  });
}
