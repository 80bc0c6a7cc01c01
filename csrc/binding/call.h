// Turns a call's tensors into checked pointers. The Python layer words the errors that users see;
// these checks keep a mistake there from becoming a stray memory access.
#pragma once

#include <pybind11/stl.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <string_view>
#include <tuple>
#include <vector>

#include "binding/tensor.h"

namespace monofast::binding {

// A width or a count, which kernels index with an int.
inline int small_size(int64_t size, const char* name) {
  require(size >= 1 && size <= (1 << 30), name, "must have a size from 1 to 2^30");
  return static_cast<int>(size);
}

// The first argument of every bound kernel: (threads, device, stream, allow_tf32), where the
// device is -1 for host memory.
using Launch = std::tuple<int, int, uintptr_t, bool>;

// A list or a tuple, read without calls into Python.
class Items : public py::object {
 public:
  PYBIND11_OBJECT_DEFAULT(Items, py::object, accepts)

  size_t size() const { return PySequence_Fast_GET_SIZE(ptr()); }

  py::handle operator[](size_t i) const {
    require(i < size(), "a list", "is too short");
    return PySequence_Fast_GET_ITEM(ptr(), i);
  }

 private:
  static bool accepts(PyObject* object) { return PyList_Check(object) || PyTuple_Check(object); }
};

// The enumerator whose name is `name`, given the names of all in order.
template <class Enum, size_t Count>
Enum named(const char* const (&names)[Count], std::string_view name, const char* argument) {
  const auto found = std::find(names, names + Count, name);
  require(found != names + Count, argument, "is unknown");
  return static_cast<Enum>(found - names);
}

// Reads one field of named tuples. It looks the name up only when the type of tuple changes, since
// a step's several dozen lookups would cost as much as its dual update.
class Field {
 public:
  explicit Field(const char* name) : name_(name) {}

  py::handle of(py::handle tuple) {
    if (Py_TYPE(tuple.ptr()) != type_) {
      require(PyTuple_Check(tuple.ptr()), name_, "is not in a named tuple");
      position_ = tuple.attr("_fields").attr("index")(name_).cast<Py_ssize_t>();
      type_ = Py_TYPE(tuple.ptr());
      Py_INCREF(type_);  // so that no other type can take its address
    }
    require(position_ < PyTuple_GET_SIZE(tuple.ptr()), name_, "is missing");
    return PyTuple_GET_ITEM(tuple.ptr(), position_);
  }

 private:
  const char* name_;
  PyTypeObject* type_ = nullptr;
  Py_ssize_t position_ = 0;
};

#define MONOFAST_FIELD(tuple, name) \
  [](py::handle from) {             \
    static Field field(name);       \
    return field.of(from);          \
  }(tuple)

// One call from Python: checks its tensors, lends scratch memory and runs the job.
class Call {
 public:
  // Scratch memory is allocated on the device of `like`.
  Call(const Launch& launch, py::handle like) : like_(like) {
    std::tie(context_.threads, context_.device, context_.stream, context_.allow_tf32) = launch;
    context_.allocate = [this](size_t bytes) { return allocate(bytes); };
  }
  Call(const Call&) = delete;

  template <class T = void>
  T* array(py::handle tensor, const char* name, DType dtype, int64_t size) const {
    return static_cast<T*>(checked(view_of(tensor), name, dtype, size));
  }

  // Null for None and for an empty tensor.
  template <class T = void>
  T* optional(py::handle tensor, const char* name, DType dtype, int64_t size) const {
    if (tensor.is_none()) return nullptr;
    const TensorView view = view_of(tensor);
    return view.numel() == 0 ? nullptr : static_cast<T*>(checked(view, name, dtype, size));
  }

  // The memory of a tensor of at least `bytes` bytes, or null if none are needed.
  void* tape(py::handle tensor, int64_t bytes) const {
    if (bytes == 0) return nullptr;
    const TensorView view = view_of(tensor);
    return checked(view, "tape", DType::kUInt8, std::max(view.numel(), bytes));
  }

  // An array that the job only reads, so that a copy can replace a strided or negated tensor.
  const void* input(py::handle tensor, const char* name, DType dtype, int64_t size) {
    if (is_negated(tensor)) tensor = kept_.emplace_back(tensor.attr("resolve_neg")());
    TensorView view = view_of(tensor);
    if (view.contiguous()) return checked(view, name, dtype, size);
    if (view.device() == -1 && view.broadcast() && view.numel() == size && size <= kSmallCopy) {
      view.rank = 0;
      return repeated(checked(view, name, dtype, 1), size_of(dtype), size);
    }
    return checked(view_of(kept_.emplace_back(tensor.attr("contiguous")())), name, dtype, size);
  }

  const void* optional_input(py::handle tensor, const char* name, DType dtype, int64_t size) {
    return tensor.is_none() ? nullptr : input(tensor, name, dtype, size);
  }

  // A result, or None. A strided one is filled through a contiguous copy.
  void* optional_output(py::handle tensor, const char* name, DType dtype, int64_t size) {
    if (tensor.is_none()) return nullptr;
    TensorView view = view_of(tensor);
    if (!view.contiguous()) {
      view = view_of(strided_.emplace_back(tensor, tensor.attr("contiguous")()).second);
    }
    return checked(view, name, dtype, size);
  }

  template <class... Jobs>
  void run(const Jobs&... jobs) const {
    {
      py::gil_scoped_release release;
      using monofast::run;  // unqualified, so that the overloads for programs are found too
      (run(context_, jobs), ...);
    }
    for (const auto& [result, copy] : strided_) result.attr("copy_")(copy);
  }

 private:
  // Up to this many elements, filling a copy here is quicker than asking torch for one.
  static constexpr int64_t kSmallCopy = 1024;

  const void* repeated(const void* element, int bytes, int64_t count) {
    char* copy = repeated_.emplace_back(new char[count * bytes]).get();
    for (int64_t i = 0; i < count; ++i) std::memcpy(copy + i * bytes, element, bytes);
    return copy;
  }

  void* checked(const TensorView& view, const char* name, DType dtype, int64_t size) const {
    require(view.dtype() == dtype, name, "has the wrong dtype");
    require(view.device() == context_.device, name, "is on the wrong device");
    require(view.numel() == size, name, "has the wrong size");
    require(view.contiguous(), name, "is not contiguous");
    require(view.base || size == 0, name, "has no storage");
    return view.data();
  }

  void* allocate(size_t bytes) {
    py::gil_scoped_acquire acquire;
    const py::object uint8 = torch_module.attr("uint8");
    kept_.push_back(like_.attr("new_empty")(bytes, py::arg("dtype") = uint8));
    return view_of(kept_.back()).data();
  }

  Context context_;
  py::handle like_;
  std::vector<py::object> kept_;
  std::vector<std::unique_ptr<char[]>> repeated_;
  std::vector<std::pair<py::handle, py::object>> strided_;
};

}  // namespace monofast::binding

template <>
struct pybind11::detail::handle_type_name<monofast::binding::Items> {
  static constexpr auto name = const_name("list | tuple");
};
