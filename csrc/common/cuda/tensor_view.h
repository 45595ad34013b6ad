// A tensor as a kernel gets it. `Binding::bind` fills one in.
#pragma once

#include <cstdint>

namespace tilewright {

// There is none if `data` is null. Strides count values, and are 0 past the last axis.
template <class T = void>
struct TensorView {
  T* data;
  int64_t strides[4];
  bool is_wide;  // fp32 rather than 16-bit, or int64 rather than int32
};

}  // namespace tilewright
