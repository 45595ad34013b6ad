// What every binding needs. Bindings see no tensors: Python passes their addresses as integers.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <exception>

#include "csrc/common/cuda/host/refusals.h"

namespace tilewright {

template <class T>
T* pointer(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

// Every module calls this once. Refusals then reach Python as their namesakes in
// _runtime/backend.py, and so send the call to the next back end unless they are caught.
inline void translate_refusals() {
  pybind11::register_local_exception_translator([](std::exception_ptr thrown) {
    const auto raise = [](const char* name, const std::exception& refusal) {
      const auto backend = pybind11::module_::import("tilewright._runtime.backend");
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

}  // namespace tilewright
