// monofast._cpu
#include <algorithm>

#include "binding/kernels.h"
#include "binding/signs.h"
#include "binding/source_hash.h"
#include "cpu/dispatch.h"
#include "cpu/interrupt.h"

namespace {

namespace py = pybind11;

unsigned long main_thread;

void run_signal_handlers() {
  // No other thread runs handlers, and one that took the GIL while Python exits would be killed.
  if (PyThread_get_thread_ident() != main_thread) return;
  py::gil_scoped_acquire acquire;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  using namespace monofast;
  module.attr("SOURCE_HASH") = binding::source_hash();
  binding::bind_kernels(module);
  main_thread =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
  check_signals = run_signal_handlers;

  module.def("signs_key", binding::signs_key);
  module.def("widths_if_plain", binding::widths_if_plain);
  module.def("multiplies_bfloat16", multiplies_bfloat16);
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
