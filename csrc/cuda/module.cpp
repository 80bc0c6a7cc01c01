// monofast._cuda: the jobs on an NVIDIA GPU.
#include "binding/kernels.h"
#include "binding/source_hash.h"
#include "cuda/fits.h"

namespace py = pybind11;
using namespace monofast;

PYBIND11_MODULE(_cuda, module) {
  module.attr("SOURCE_HASH") = binding::source_hash();
  binding::bind_kernels(module);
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
