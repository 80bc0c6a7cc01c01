// Recognises a `monotone` argument that is given as lists, far faster than Python can walk them.
#pragma once

#include <algorithm>
#include <cmath>

#include "binding/call.h"

namespace monofast::binding {

// The value of a float, or of a small int or a bool, and NaN for anything else.
inline double plain_number(PyObject* object) {
  if (PyFloat_CheckExact(object)) return PyFloat_AS_DOUBLE(object);
  if (!PyLong_CheckExact(object) && !PyBool_Check(object)) return NAN;
  int overflow;
  const long value = PyLong_AsLongAndOverflow(object, &overflow);
  return overflow ? NAN : static_cast<double>(value);
}

// Bytes that are equal only for lists of equal signs and shape, or None unless `signs` is a list
// of the numbers -1, 0 and 1, or a list of such lists.
inline py::object signs_key(const Items& signs) {
  // Python has one object for the int 0, so most rows are passed over by their pointers alone.
  const py::int_ zero(0);
  std::vector<PyObject*> zeros;
  std::vector<int64_t> key;
  int64_t position = 0;
  const auto add = [&](PyObject* row) {
    PyObject** entries = PySequence_Fast_ITEMS(row);
    const Py_ssize_t size = PySequence_Fast_GET_SIZE(row);
    if (position > 0) zeros.resize(size, zero.ptr());
    const bool is_blank = position > 0 && std::equal(entries, entries + size, zeros.data());
    for (Py_ssize_t i = 0; !is_blank && i < size; ++i) {
      if (entries[i] == zero.ptr()) continue;
      const double sign = plain_number(entries[i]);
      if (sign == 0) continue;
      if (sign != 1 && sign != -1) return false;
      key.push_back(2 * (position + i) + (sign < 0));
    }
    position += size;
    return true;
  };
  const auto is_list = [](py::handle row) { return py::isinstance<Items>(row); };
  const int64_t rows = signs.size() && is_list(signs[0]) ? signs.size() : 0;
  if (rows == 0 && !add(signs.ptr())) return py::none();
  PyObject** items = PySequence_Fast_ITEMS(signs.ptr());
  for (int64_t r = 0; r < rows; ++r) {
    if (!is_list(items[r]) || Py_SIZE(items[r]) != Py_SIZE(items[0]) || !add(items[r])) {
      return py::none();
    }
  }
  key.insert(key.end(), {rows, position});
  return py::bytes(reinterpret_cast<const char*>(key.data()), key.size() * sizeof(int64_t));
}

}  // namespace monofast::binding
