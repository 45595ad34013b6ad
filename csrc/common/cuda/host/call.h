// Reads a call's named tuple from C++, which is a microsecond or two faster than passing each
// address from Python.
#pragma once

#include <pybind11/pybind11.h>

#include "csrc/common/cuda/host/binding.h"

namespace tilewright {

// A name to look up. Make it once: it is never freed.
class Name {
 public:
  explicit Name(const char* text) : interned_(PyUnicode_InternFromString(text)) {}
  operator PyObject*() const { return interned_; }

 private:
  PyObject* interned_;
};

inline pybind11::object owned(PyObject* result) {
  if (!result) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(result);
}

inline uintptr_t as_address(pybind11::handle integer) {
  return reinterpret_cast<uintptr_t>(PyLong_AsVoidPtr(integer.ptr()));
}

// That of a tensor's first value, or null for None.
template <class T = void>
T* address_of(pybind11::handle tensor) {
  static const Name data_ptr("data_ptr");
  if (tensor.is_none()) return nullptr;
  return pointer<T>(as_address(owned(PyObject_CallMethodNoArgs(tensor.ptr(), data_ptr))));
}

class Call {
 public:
  explicit Call(pybind11::handle call) : call_(call) {}

  template <class T = void>
  T* address(const Name& field) const {
    return address_of<T>(get(field));
  }

  double number(const Name& field, double if_none = 0) const {
    const pybind11::object value = get(field);
    return value.is_none() ? if_none : value.cast<double>();
  }

 private:
  pybind11::object get(const Name& field) const {
    return owned(PyObject_GetAttr(call_.ptr(), field));
  }

  pybind11::handle call_;
};

// Asks torch for a device's current stream, through `stream_reader` in _runtime/backend.py.
class CurrentStream {
 public:
  explicit CurrentStream(pybind11::object reader) : reader_(reader) {}
  uintptr_t operator()() const { return as_address(owned(PyObject_CallNoArgs(reader_.ptr()))); }

 private:
  pybind11::object reader_;
};

}  // namespace tilewright
