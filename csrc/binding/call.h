// Turns torch tensors into checked pointers through Python's C API, so that the extension needs
// no libtorch. The Python layer words the errors that users see; these checks keep a mistake
// there from becoming a stray memory access.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <string>
#include <tuple>
#include <vector>

#include "jobs/context.h"

namespace monofast::binding {

namespace py = pybind11;

// Attribute names and dtype objects, looked up once and kept for the life of the process.
struct TorchNames {
  py::str data_ptr{"data_ptr"}, dtype{"dtype"}, get_device{"get_device"};
  py::str contiguous{"contiguous"}, is_contiguous{"is_contiguous"}, numel{"numel"}, shape{"shape"};
  std::array<py::object, 7> dtypes;  // in the order of DType

  TorchNames() {
    auto torch = py::module_::import("torch");
    auto slot = dtypes.begin();
    for (auto name : {"float32", "float64", "bfloat16", "float16", "uint8", "int32", "int64"}) {
      *slot++ = torch.attr(name);
    }
  }
};

inline const TorchNames* names = nullptr;

// Every module calls this first.
inline void initialise() { names = new TorchNames; }

inline py::object call_method(py::handle object, py::handle name) {
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), name.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline void require(bool condition, const char* name, const char* problem) {
  if (!condition) throw py::value_error(std::string(name) + " " + problem);
}

inline DType floating_dtype(py::handle dtype) {
  for (auto known : {DType::kFloat32, DType::kFloat64, DType::kBFloat16, DType::kFloat16}) {
    if (dtype.is(names->dtypes[static_cast<int>(known)])) return known;
  }
  throw py::type_error("expected a floating-point dtype");
}

inline DType dtype_of(py::handle tensor) { return floating_dtype(tensor.attr(names->dtype)); }

inline int64_t numel_of(py::handle tensor) {
  return call_method(tensor, names->numel).cast<int64_t>();
}

template <size_t Rank>
std::array<int64_t, Rank> shape_of(py::handle tensor, const char* name) {
  py::tuple shape = tensor.attr(names->shape);
  require(shape.size() == Rank, name, "has the wrong number of dimensions");
  std::array<int64_t, Rank> sizes;
  for (size_t i = 0; i < Rank; ++i) sizes[i] = shape[i].cast<int64_t>();
  return sizes;
}

// A width or a count, which kernels index with an int.
inline int small_size(int64_t size, const char* name) {
  require(size >= 1 && size <= (1 << 30), name, "must have a size from 1 to 2^30");
  return static_cast<int>(size);
}

// The first argument of every bound kernel: (threads, device, stream, allow_tf32), where the
// device is -1 for host memory.
using Launch = std::tuple<int, int, uintptr_t, bool>;

// One call from Python: checks its tensors, lends scratch memory and runs the job.
class Call {
 public:
  // Scratch memory is allocated on the device of `like`.
  Call(const Launch& launch, py::handle like) : like_(like) {
    std::tie(context_.threads, context_.device, context_.stream, context_.allow_tf32) = launch;
    kept_.reserve(16);
    context_.allocate = [this](size_t bytes) { return allocate(bytes); };
  }
  Call(const Call&) = delete;

  template <class T = void>
  T* array(py::handle tensor, const char* name, DType dtype, int64_t size) const {
    const py::object found = tensor.attr(names->dtype);
    require(found.is(names->dtypes[static_cast<int>(dtype)]), name, "has the wrong dtype");
    require(call_method(tensor, names->get_device).cast<int>() == context_.device, name,
            "is on the wrong device");
    require(numel_of(tensor) == size, name, "has the wrong size");
    require(call_method(tensor, names->is_contiguous).ptr() == Py_True, name, "is not contiguous");
    void* data = data_of(tensor);
    require(data || size == 0, name, "has no storage");
    return static_cast<T*>(data);
  }

  // Null for None and for an empty tensor, which is how a registered op spells None.
  template <class T = void>
  T* optional(py::handle tensor, const char* name, DType dtype, int64_t size) const {
    if (tensor.is_none() || numel_of(tensor) == 0) return nullptr;
    return array<T>(tensor, name, dtype, size);
  }

  // An array that the job only reads, so that a strided tensor can be replaced by a copy.
  const void* input(py::handle tensor, const char* name, DType dtype, int64_t size) {
    return array(kept_.emplace_back(call_method(tensor, names->contiguous)), name, dtype, size);
  }

  const void* optional_input(py::handle tensor, const char* name, DType dtype, int64_t size) {
    return tensor.is_none() ? nullptr : input(tensor, name, dtype, size);
  }

  template <class Job>
  void run(const Job& job) const {
    py::gil_scoped_release release;
    monofast::run(context_, job);
  }

 private:
  static void* data_of(py::handle tensor) {
    return reinterpret_cast<void*>(call_method(tensor, names->data_ptr).cast<uintptr_t>());
  }

  void* allocate(size_t bytes) {
    py::gil_scoped_acquire acquire;
    py::handle uint8 = names->dtypes[static_cast<int>(DType::kUInt8)];
    kept_.push_back(like_.attr("new_empty")(bytes, py::arg("dtype") = uint8));
    return data_of(kept_.back());
  }

  Context context_;
  py::handle like_;
  std::vector<py::object> kept_;
};

}  // namespace monofast::binding
