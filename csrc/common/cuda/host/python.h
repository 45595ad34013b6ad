// Reads Python's objects: the call, the plan that the back end made for it, and their tensors.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tilewright {

namespace py = pybind11;

// A name to look up. Make it once: it is never freed.
class Name {
 public:
  explicit Name(const char* text) : interned_(PyUnicode_InternFromString(text)) {}
  operator PyObject*() const { return interned_; }

 private:
  PyObject* interned_;
};

inline py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// A named tuple, or any other object with attributes. Reading one is too slow for a launch.
class Record {
 public:
  Record(py::handle object) : object_(py::reinterpret_borrow<py::object>(object)) {}

  py::object object() const { return object_; }
  Record operator[](const char* name) const { return py::getattr(object_, name); }
  Record item(int index) const { return owned(PySequence_GetItem(object_.ptr(), index)); }
  int length() const { return py::len(object_); }

  bool has(const char* name) const { return !py::getattr(object_, name, py::none()).is_none(); }

  template <class T = int>
  T as() const {
    return object_.cast<T>();
  }
  template <class T = int>
  T get(const char* name) const {
    return (*this)[name].as<T>();
  }
  template <class T>
  T get(const char* name, T if_absent) const {
    return has(name) ? get<T>(name) : if_absent;
  }

  // A string, as the value of `Enum` that has its place among `names`.
  template <class Enum>
  Enum choice(const char* name, std::initializer_list<std::string_view> names) const {
    const auto found = std::find(names.begin(), names.end(), get<std::string>(name));
    if (found == names.end()) throw py::value_error(std::string("tilewright: unknown ") + name);
    return static_cast<Enum>(found - names.begin());
  }

 private:
  py::object object_;
};

// What is the same about a tensor in all calls of a signature. One that is None has no axes.
class TensorLayout {
 public:
  TensorLayout() = default;
  explicit TensorLayout(const Record& tensor)
      : itemsize(tensor.get("itemsize")), dtype_(py::str(tensor["dtype"].object())) {
    for (py::handle size : tensor["shape"].object()) sizes_.push_back(size.cast<int64_t>());
    for (py::handle stride : tensor["stride"].object()())
      strides_.push_back(stride.cast<int64_t>());
  }

  int itemsize = 0;

  bool is(const std::string& dtype) const { return dtype_ == "torch." + dtype; }
  int rank() const { return sizes_.size(); }

  // Negative axes count from the end. Both are 0 for an axis that it lacks.
  int64_t size(int axis) const { return at(sizes_, axis); }
  int64_t stride(int axis) const { return at(strides_, axis); }

 private:
  int64_t at(const std::vector<int64_t>& values, int axis) const {
    if (axis < 0) axis += rank();
    return 0 <= axis && axis < rank() ? values[axis] : 0;
  }

  std::string dtype_;
  std::vector<int64_t> sizes_, strides_;
};

}  // namespace tilewright
