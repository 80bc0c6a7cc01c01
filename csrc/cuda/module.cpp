// monofast._cuda: the jobs on an NVIDIA GPU.
#include "binding/network.h"
#include "cuda/fits.h"

namespace py = pybind11;
using namespace monofast;

PYBIND11_MODULE(_cuda, module) {
  binding::initialise();
  binding::bind_network(module);
  module.def("unusable", cuda::unusable);
  module.def("fits",
             [](int device, py::handle dtype, const std::vector<int64_t>& widths, int n_features) {
               return cuda::fits(device, binding::floating_dtype(dtype), widths, n_features);
             });
}
