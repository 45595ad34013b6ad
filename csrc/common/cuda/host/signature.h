// A call's signature, read several times faster than `_runtime/signature.py` can in Python.
//
// Tensors are inspected through DLPack's C exchange table, a stable ABI that needs no libtorch.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <string>
#include <tuple>
#include <vector>

#include "csrc/common/cuda/host/python.h"

namespace tilewright {

// The binary layout of the parts of DLPack 1.x that are used here.
namespace dlpack {

struct Tensor {
  uintptr_t data;
  int32_t device_kind, device_index;
  int32_t rank;
  uint8_t dtype_kind, bits;
  uint16_t lanes;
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
  // `tensor_type` must have the table. Of its subclasses, only plain parameters are read.
  SignatureReader(py::object tensor_type, py::object parameter_type)
      : tensor_type_(tensor_type), parameter_type_(parameter_type) {
    exchange_ = tensor_type.attr("__dlpack_c_exchange_api__").cast<py::capsule>();
    if (exchange_->major_version != 1 || !exchange_->view) {
      throw py::attribute_error("DLPack's exchange table is not of version 1");
    }
  }

  // Bytes that are equal only for calls of one signature, or None if an argument is unusual.
  py::object read(py::handle call, bool grad_enabled) const {
    Words words;
    const bool has_fields = PyTuple_Check(call.ptr()) || PyList_Check(call.ptr());
    if (!has_fields || !append_all(words, call.ptr(), grad_enabled)) {
      PyErr_Clear();
      return py::none();
    }
    append_distances(words);
    return py::bytes(words.bytes);
  }

 private:
  struct Extent {
    int64_t start, bytes, place;
  };

  // Seven bits to a byte, with the eighth set where more follow: a short key is quick to hash.
  struct Words {
    std::string bytes;
    std::vector<Extent> extents;  // of the tensors so far, but for empty ones

    Words() { bytes.reserve(512), extents.reserve(32); }
    void add(std::initializer_list<int64_t> words) {
      for (uint64_t word : words) {
        for (; word > 127; word >>= 7) bytes.push_back(static_cast<char>(word | 128));
        bytes.push_back(static_cast<char>(word));
      }
    }
  };

  enum Tag : int64_t {
    kNone,
    kFloat,
    kRareFloat,
    kFalse,
    kTrue,
    kInt,
    kString,
    kSequence,
    kTensor
  };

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
    if (type == tensor_type_.ptr() || is_plain_parameter(value)) {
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
      append_float(words, PyFloat_AS_DOUBLE(value));
    } else {
      return false;
    }
    return true;
  }

  static void append_float(Words& words, double value) {
    if (FLT_MIN <= std::abs(value) && std::abs(value) <= FLT_MAX) {
      return words.add({kFloat, value > 0});
    }
    int64_t bits;
    std::memcpy(&bits, &value, sizeof(bits));
    words.add({kRareFloat, bits});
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
    const int64_t start = tensor.data + tensor.byte_offset;
    words.add({kTensor, tensor.device_kind, tensor.device_index, tensor.dtype_kind, tensor.bits,
               tensor.lanes, start % 16, tensor.rank});
    int64_t last = 0;
    bool is_empty = false, is_spread = true;
    for (int axis = 0; axis < tensor.rank; ++axis) {
      words.add({tensor.sizes[axis], tensor.strides[axis]});
      last += (tensor.sizes[axis] - 1) * tensor.strides[axis];
      is_empty |= tensor.sizes[axis] == 0;
      is_spread &= tensor.sizes[axis] <= 1 || tensor.strides[axis] != 1;
    }
    if (is_spread && is_negated(value)) return false;
    const int64_t bytes = (last + 1) * ((tensor.bits * tensor.lanes + 7) / 8);
    if (!is_empty) words.extents.push_back({start, bytes, int64_t(words.extents.size())});
    return true;
  }

  // For each tensor that starts within the reach of lower ones, how far it is from their first.
  static void append_distances(Words& words) {
    std::sort(words.extents.begin(), words.extents.end(), [](const Extent& a, const Extent& b) {
      return std::tie(a.start, a.bytes, a.place) < std::tie(b.start, b.bytes, b.place);
    });
    Extent first{};
    int64_t reach = 0;
    for (const Extent& extent : words.extents) {
      if (extent.start >= reach) {
        first = extent;
      } else {
        words.add({extent.place, first.place, extent.start - first.start});
      }
      reach = std::max(reach, extent.start + extent.bytes);
    }
  }

  // An engine's weights may be of a subclass of its own, which leaves their ops to torch.
  bool is_plain_parameter(PyObject* value) const {
    static const Name name("__torch_dispatch__");
    PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(value));
    if (type == parameter_type_.ptr()) return true;
    return PyObject_TypeCheck(value, reinterpret_cast<PyTypeObject*>(parameter_type_.ptr())) &&
           owned(PyObject_GetAttr(type, name))
               .is(owned(PyObject_GetAttr(tensor_type_.ptr(), name)));
  }

  static bool requires_grad(PyObject* tensor) {
    static const Name name("requires_grad");
    return owned(PyObject_GetAttr(tensor, name)).ptr() == Py_True;
  }

  // Only the imaginary part of a conjugate can be, and no two of its values are neighbours.
  static bool is_negated(PyObject* tensor) {
    static const Name name("is_neg");
    return owned(PyObject_CallMethodNoArgs(tensor, name)).ptr() == Py_True;
  }

  const py::object tensor_type_, parameter_type_;
  const dlpack::Exchange* exchange_;
};

// Adds `signature_reader(Tensor, Parameter)`, which returns `read`, to an extension.
inline void define_signature_reader(py::module_& module) {
  module.def("signature_reader", [](py::object tensor, py::object parameter) {
    return py::cpp_function(
        [reader = SignatureReader(tensor, parameter)](py::handle call, bool grad_enabled) {
          return reader.read(call, grad_enabled);
        });
  });
}

}  // namespace tilewright
