// The one way in from Python, whose other half is _runtime/binding.py.
//
// An op is a class on `Binding<Params>`. It is made once for a signature, from a call and from the
// plan that its back end chose. Its constructor fills in `params_`, and binds each pointer, tensor
// map and float there to an argument. For every call it then gets a copy of `params_` in which
// those are the call's:
//
//   void launch(Params& params, uintptr_t stream) const;
//
// In both, the tensors' device is current.
#pragma once

#include <memory>
#include <optional>

#include "csrc/common/cuda/host/python.h"
#include "csrc/common/cuda/host/signature.h"
#include "csrc/common/cuda/host/tensor_map.h"
#include "csrc/common/cuda/tensor_view.h"

namespace tilewright {

// Where a call has an argument: in a field of its named tuple, or in an item of that.
struct Argument {
  static constexpr int kNone = -1, kScratch = -2;

  int field = kNone, item = kNone;

  bool operator==(Argument other) const { return field == other.field && item == other.item; }
};

struct Tensor : TensorLayout {
  Argument from;

  explicit operator bool() const { return from.field != Argument::kNone; }
};

template <class Params>
class Binding {
 public:
  int64_t scratch_bytes() const { return scratch_bytes_; }

  Params params_for(py::handle call, py::handle scratch) const {
    Params params = params_;
    Argument last;
    char* address = nullptr;
    for (const Slot& slot : slots_) {
      void* target = reinterpret_cast<char*>(&params) + slot.place;
      if (slot.kind == Kind::kFloat || slot.kind == Kind::kDouble) {
        write_number(slot.kind, target, argument(call, slot.from));
        continue;
      }
      if (!(slot.from == last)) {
        last = slot.from;
        address = last.field == Argument::kScratch ? address_of(scratch)
                                                   : address_of(argument(call, last));
      }
      write_address(slot.kind, target, address + slot.offset);
    }
    return params;
  }

 protected:
  // `call` is only for the constructor's time.
  explicit Binding(const Record& call) : call_(call.object()) {}

  // One that is None, or that this kind of call lacks, is false and binds nothing.
  Tensor tensor(const char* name, int item = Argument::kNone) const {
    const Record call = call_;
    if (!call.has(name)) return {};
    return {TensorLayout(item == Argument::kNone ? call[name] : call[name].item(item)),
            {field(name), item}};
  }

  // Memory that is new for each launch, in one piece.
  Tensor scratch(int64_t bytes) {
    if (scratch_bytes_) throw std::logic_error("tilewright: scratch asked for twice");
    scratch_bytes_ = bytes;
    return {{}, {bytes ? Argument::kScratch : Argument::kNone}};
  }

  // Each `target` lies in `params_`. The pointer is to `offset` bytes into the tensor.
  template <class T>
  Tensor bind(T*& target, Tensor tensor, int64_t offset = 0) {
    if (tensor) add(Kind::kPointer, &target, tensor.from, offset);
    return tensor;
  }
  template <class T>
  Tensor bind(TensorView<T>& target, const char* name) {
    const Tensor given = bind(target.data, tensor(name));
    for (int axis = 0; axis < 4; ++axis) target.strides[axis] = given.stride(axis);
    target.is_wide = given.is("float32") || given.is("int64");
    return given;
  }
  void bind(CUtensorMap& target, const Tensor& tensor, const CUtensorMap& map, int64_t offset = 0) {
    target = map;
    if (tensor) add(Kind::kTensorMap, &target, tensor.from, offset);
  }
  // It keeps its value if the call has no such number.
  template <class T, class = std::enable_if_t<std::is_floating_point_v<T>>>
  void bind(T& target, const char* name) {
    if (Record(call_).has(name))
      add(sizeof(T) == 4 ? Kind::kFloat : Kind::kDouble, &target, {field(name)});
  }

  Params params_ = {};

 private:
  enum class Kind { kPointer, kTensorMap, kFloat, kDouble };

  struct Slot {
    Kind kind;
    ptrdiff_t place;
    Argument from;
    int64_t offset;
  };

  void add(Kind kind, const void* target, Argument from, int64_t offset = 0) {
    const ptrdiff_t place = static_cast<const char*>(target) - reinterpret_cast<char*>(&params_);
    if (size_t(place) >= sizeof(Params))
      throw std::logic_error("tilewright: bound outside params_");
    slots_.push_back({kind, place, from, offset});
  }

  int field(const char* name) const {
    return call_.attr("_fields").attr("index")(name).template cast<int>();
  }

  static py::object argument(py::handle call, Argument from) {
    const auto value = py::reinterpret_borrow<py::object>(PyTuple_GET_ITEM(call.ptr(), from.field));
    return from.item == Argument::kNone ? value : owned(PySequence_GetItem(value.ptr(), from.item));
  }

  static char* address_of(py::handle tensor) {
    static const Name data_ptr("data_ptr");
    const py::object address = owned(PyObject_CallMethodNoArgs(tensor.ptr(), data_ptr));
    return static_cast<char*>(PyLong_AsVoidPtr(address.ptr()));
  }

  static void write_address(Kind kind, void* target, void* address) {
    if (kind == Kind::kTensorMap) return retarget(*static_cast<CUtensorMap*>(target), address);
    std::memcpy(target, &address, sizeof(address));
  }

  static void write_number(Kind kind, void* target, py::handle number) {
    const double value = number.cast<double>();
    if (kind == Kind::kFloat) {
      *static_cast<float*>(target) = value;
    } else {
      *static_cast<double*>(target) = value;
    }
  }

  py::handle call_;
  std::vector<Slot> slots_;
  int64_t scratch_bytes_ = 0;
};

// Adds a function that takes a call and its plan, and returns the launch for their signature.
// `stream()` gives the current stream, and `allocator(bytes)` a function that makes scratch memory.
template <class Op>
void define_op(py::module_& module, const char* name) {
  module.def(name, [](py::handle call, py::handle plan, int device, py::object stream,
                      py::object allocator) {
    const DeviceGuard guard(device);
    const std::shared_ptr<const Op> op(new Op(call, plan));
    const py::object allocate = op->scratch_bytes() ? allocator(op->scratch_bytes()) : py::object();
    return py::cpp_function([op, device, stream, allocate](const py::tuple& call) {
      const py::object scratch =
          allocate ? owned(PyObject_CallNoArgs(allocate.ptr())) : py::object();
      const DeviceGuard guard(device);
      auto params = op->params_for(call, scratch);
      op->launch(params, owned(PyObject_CallNoArgs(stream.ptr())).cast<uintptr_t>());
    });
  });
}

// Refusals reach Python as their namesakes in _runtime/backend.py, and so send the call to the next
// back end unless they are caught.
inline void translate_refusals() {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    const auto raise = [](const char* name, const std::exception& refusal) {
      const auto backend = py::module_::import("tilewright._runtime.backend");
      PyErr_SetString(backend.attr(name).ptr(), refusal.what());
    };
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const DoesNotFit& refusal) {
      raise("DoesNotFit", refusal);
    } catch (const Unavailable& refusal) {
      raise("Unavailable", refusal);
    }
  });
}

// What every extension has besides its ops.
inline void define_common(py::module_& module) {
  translate_refusals();
  define_signature_reader(module);
}

}  // namespace tilewright
