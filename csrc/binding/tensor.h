// Reads a torch tensor's pointer and layout through DLPack's C exchange API. That is a versioned
// ABI, so the extension needs no libtorch, and it is far quicker than calling tensor methods.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <optional>
#include <string>

#include "jobs/context.h"

namespace monofast::binding {

namespace py = pybind11;

inline void require(bool condition, const char* name, const char* problem) {
  if (!condition) throw py::value_error(std::string(name) + " " + problem);
}

// DLPack 1.x's DLTensor. It borrows from the tensor that it describes.
struct TensorView {
  void* base;
  int32_t device_type, device_index, rank;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;

  void* data() const { return static_cast<char*>(base) + byte_offset; }

  // -1 for host memory, the index of a CUDA device, or -2 for any other.
  int device() const { return device_type == 1 ? -1 : device_type == 2 ? device_index : -2; }

  std::optional<DType> dtype() const {
    enum { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4 };
    if (type_code == kFloat && type_bits == 32) return DType::kFloat32;
    if (type_code == kFloat && type_bits == 64) return DType::kFloat64;
    if (type_code == kFloat && type_bits == 16) return DType::kFloat16;
    if (type_code == kBFloat && type_bits == 16) return DType::kBFloat16;
    if (type_code == kUInt && type_bits == 8) return DType::kUInt8;
    if (type_code == kInt && type_bits == 32) return DType::kInt32;
    if (type_code == kInt && type_bits == 64) return DType::kInt64;
    return std::nullopt;
  }

  int64_t numel() const {
    int64_t count = 1;
    for (int i = 0; i < rank; ++i) count *= shape[i];
    return count;
  }

  // One element, seen everywhere, as the gradient of a sum is.
  bool broadcast() const {
    for (int i = 0; i < rank; ++i) {
      if (shape[i] != 1 && strides[i] != 0) return false;
    }
    return true;
  }

  bool contiguous() const {
    int64_t expected = 1;
    for (int i = rank - 1; i >= 0; --i) {
      if (shape[i] != 1 && strides[i] != expected) return numel() == 0;
      expected *= shape[i];
    }
    return true;
  }
};

// The start of DLPack 1.x's DLPackExchangeAPI.
struct ExchangeApi {
  uint32_t major, minor;
  const ExchangeApi* older;
  void* unused[3];
  int (*view)(void* tensor, TensorView* result);
};

inline const ExchangeApi* exchange = nullptr;
// Kept for the life of the process.
inline py::handle torch_module, tensor_type, parameter_type, is_neg_method;

// Every module calls this first.
inline void initialise() {
  torch_module = py::module_::import("torch").release();
  tensor_type = py::object(torch_module.attr("Tensor")).release();
  parameter_type = py::object(torch_module.attr("nn").attr("Parameter")).release();
  is_neg_method = py::object(tensor_type.attr("is_neg")).release();
  const py::object capsule = tensor_type.attr("__dlpack_c_exchange_api__");
  exchange = static_cast<ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (!exchange) throw py::error_already_set();
  while (exchange && exchange->major != 1) exchange = exchange->older;
  if (!exchange || !exchange->view) throw py::import_error("this torch does not offer DLPack 1.x");
}

inline TensorView view_of(py::handle tensor) {
  TensorView view;
  if (exchange->view(tensor.ptr(), &view) != 0) throw py::error_already_set();
  return view;
}

// Whether the tensor's memory holds minus its values, as that of `z.conj().imag` does. DLPack does
// not show this.
inline bool is_negated(py::handle tensor) {
  const auto answer =
      py::reinterpret_steal<py::object>(PyObject_CallOneArg(is_neg_method.ptr(), tensor.ptr()));
  if (!answer) throw py::error_already_set();
  return answer.ptr() == Py_True;
}

// Nothing for any but a dense tensor or parameter, of exactly that type, that has memory.
inline std::optional<TensorView> ordinary_view_of(py::handle tensor) {
  const py::handle type = py::type::handle_of(tensor);
  if (!type.is(parameter_type) && !type.is(tensor_type)) return std::nullopt;
  TensorView view;
  if (exchange->view(tensor.ptr(), &view) != 0) return PyErr_Clear(), std::nullopt;
  return view.base && view.device() != -2 ? std::optional(view) : std::nullopt;
}

// From a torch.dtype.
inline DType floating_dtype(py::handle dtype) {
  const char* names[] = {"float32", "float64", "bfloat16", "float16"};  // in the order of DType
  for (int i = 0; i < 4; ++i) {
    if (dtype.is(py::getattr(torch_module, names[i]))) return static_cast<DType>(i);
  }
  throw py::type_error("expected a floating-point dtype");
}

inline DType dtype_of(py::handle tensor) {
  const auto dtype = view_of(tensor).dtype();
  if (!dtype || *dtype > DType::kFloat16) throw py::type_error("expected a floating-point tensor");
  return *dtype;
}

inline int64_t numel_of(py::handle tensor) { return view_of(tensor).numel(); }

template <int Rank>
std::array<int64_t, Rank> shape_of(py::handle tensor, const char* name) {
  const TensorView view = view_of(tensor);
  require(view.rank == Rank, name, "has the wrong number of dimensions");
  std::array<int64_t, Rank> sizes;
  for (int i = 0; i < Rank; ++i) sizes[i] = view.shape[i];
  return sizes;
}

}  // namespace monofast::binding
