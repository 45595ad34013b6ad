// Bindings see no tensors: Python passes their addresses as integers.
#pragma once

#include <cstdint>

namespace tilewright {

template <class T>
T* pointer(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

}  // namespace tilewright
