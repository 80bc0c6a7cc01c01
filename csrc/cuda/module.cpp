// monofast._cuda: the jobs on an NVIDIA GPU.
#include "binding/switch_tower.h"
#include "binding/term.h"
#include "cuda/fits.h"

namespace py = pybind11;
using namespace monofast;

PYBIND11_MODULE(_cuda, module) {
  binding::initialise();
  binding::bind_network(module);
  binding::bind_constraint(module);
  binding::bind_term(module);
  binding::bind_switch(module);
  binding::bind_switch_tower(module);
  binding::bind_switch_stage(module);

  module.def("unusable", cuda::unusable);
  module.def("fits",
             [](int device, py::handle dtype, const std::vector<int64_t>& widths, int n_features) {
               return cuda::fits(device, binding::floating_dtype(dtype), widths, n_features);
             });
  module.def("fits_switch", [](int device, py::handle dtype, int64_t in, int64_t out) {
    return cuda::fits_switch(device, binding::floating_dtype(dtype), in, out);
  });
}
