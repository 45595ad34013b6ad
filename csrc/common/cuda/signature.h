// A call's signature, read several times faster than `_runtime/dispatch.py` can in Python.
//
// Tensors are inspected through DLPack's C exchange table, a stable ABI that needs no libtorch.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <string>

#include "csrc/common/cuda/call.h"

namespace tilewright {

// The binary layout of the parts of DLPack 1.x that are used here.
namespace dlpack {

struct Tensor {
  uintptr_t data;
  int32_t device_kind, device_index;
  int32_t rank;
  uint32_t dtype;
  const int64_t *sizes, *strides;
  uint64_t byte_offset;
};

struct Exchange {
  uint32_t major_version, minor_version;
  void* unused[4];
  int (*view)(PyObject* tensor, Tensor* result);
};

}  // namespace dlpack

class SignatureReader {
 public:
  // `tensor_type` must have the table. Of its subclasses, only `parameter_type` is read.
  SignatureReader(pybind11::object tensor_type, pybind11::object parameter_type)
      : tensor_type_(tensor_type), parameter_type_(parameter_type) {
    exchange_ = tensor_type.attr("__dlpack_c_exchange_api__").cast<pybind11::capsule>();
    if (exchange_->major_version != 1 || !exchange_->view) {
      throw pybind11::attribute_error("DLPack's exchange table is not of version 1");
    }
  }

  // Bytes that are equal only for calls of one signature, or None if an argument is unusual.
  pybind11::object read(pybind11::handle call, bool grad_enabled) const {
    Words words;
    const bool has_fields = PyTuple_Check(call.ptr()) || PyList_Check(call.ptr());
    if (!has_fields || !append_all(words, call.ptr(), grad_enabled)) {
      PyErr_Clear();
      return pybind11::none();
    }
    return pybind11::bytes(words.bytes);
  }

 private:
  // Seven bits to a byte, with the eighth set where more follow: a short key is quick to hash.
  struct Words {
    std::string bytes;

    Words() { bytes.reserve(512); }
    void add(std::initializer_list<int64_t> words) {
      for (uint64_t word : words) {
        for (; word > 127; word >>= 7) bytes.push_back(static_cast<char>(word | 128));
        bytes.push_back(static_cast<char>(word));
      }
    }
  };

  enum Tag : int64_t { kNone, kFloat, kFalse, kTrue, kInt, kString, kSequence, kTensor };

  bool append_all(Words& words, PyObject* sequence, bool grad_enabled) const {
    const Py_ssize_t length = PySequence_Fast_GET_SIZE(sequence);
    words.add({kSequence, length});
    for (Py_ssize_t i = 0; i < length; ++i) {
      if (!append(words, PySequence_Fast_GET_ITEM(sequence, i), grad_enabled)) return false;
    }
    return true;
  }

  bool append(Words& words, PyObject* value, bool grad_enabled) const {
    const PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(value));
    if (type == tensor_type_.ptr() || type == parameter_type_.ptr()) {
      return !(grad_enabled && requires_grad(value)) && append_tensor(words, value);
    }
    if (PyList_CheckExact(value) || PyTuple_CheckExact(value)) {
      if (Py_EnterRecursiveCall("")) return false;
      const bool read = append_all(words, value, grad_enabled);
      Py_LeaveRecursiveCall();
      return read;
    }
    if (PyLong_CheckExact(value)) {
      words.add({kInt, PyLong_AsLongLong(value)});
      return !PyErr_Occurred();
    }
    if (PyUnicode_CheckExact(value)) return append_string(words, value);
    if (value == Py_None) {
      words.add({kNone});
    } else if (PyBool_Check(value)) {
      words.add({value == Py_True ? kTrue : kFalse});
    } else if (PyFloat_CheckExact(value)) {
      words.add({kFloat});
    } else {
      return false;
    }
    return true;
  }

  static bool append_string(Words& words, PyObject* value) {
    Py_ssize_t length = 0;
    const char* text = PyUnicode_AsUTF8AndSize(value, &length);
    if (!text) return false;
    words.add({kString, length});
    words.bytes.append(text, length);
    return true;
  }

  bool append_tensor(Words& words, PyObject* value) const {
    dlpack::Tensor tensor;
    if (exchange_->view(value, &tensor)) return false;
    const int64_t misalignment = (tensor.data + tensor.byte_offset) % 16;
    words.add({kTensor, tensor.device_kind, tensor.device_index, tensor.dtype, misalignment,
               tensor.rank});
    for (int axis = 0; axis < tensor.rank; ++axis)
      words.add({tensor.sizes[axis], tensor.strides[axis]});
    return true;
  }

  static bool requires_grad(PyObject* tensor) {
    static const Name name("requires_grad");
    return owned(PyObject_GetAttr(tensor, name)).ptr() == Py_True;
  }

  const pybind11::object tensor_type_, parameter_type_;
  const dlpack::Exchange* exchange_;
};

// Adds `signature_reader(Tensor, Parameter)`, which returns `read`, to an extension.
inline void define_signature_reader(pybind11::module_& module) {
  module.def("signature_reader", [](pybind11::object tensor, pybind11::object parameter) {
    return pybind11::cpp_function(
        [reader = SignatureReader(tensor, parameter)](pybind11::handle call, bool grad_enabled) {
          return reader.read(call, grad_enabled);
        });
  });
}

}  // namespace tilewright
