// Describes a tensor to the copy engine (TMA). The driver is reached through the runtime, so that
// an extension loads on a machine with no driver.
#pragma once

#include <cuda.h>

#include "csrc/common/cuda/launch.h"

namespace tilewright {

// For 16-bit values [sizes[0], ..., sizes[3]], whose last axis is contiguous. A copy brings one
// panel: 64 values of the last axis, at `rows` steps of axis 1. What lies outside arrives as zeros.
inline CUtensorMap map_panels(const void* data, const int64_t (&sizes)[4],
                              const int64_t (&strides)[4], uint32_t rows) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault),
          "finding the driver's tensor maps");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();

  cuuint64_t extents[4], steps[4];
  for (int axis = 0; axis < 4; ++axis) {
    extents[3 - axis] = sizes[axis];
    steps[3 - axis] = sizes[axis] > 1 ? 2 * strides[axis] : 16;
  }
  const cuuint32_t box[4] = {64, 1, rows, 1}, ones[4] = {1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(data), extents, steps + 1,
             box, ones, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("tilewright: describing a tensor: driver error " +
                             std::to_string(status));
  }
  return map;
}

}  // namespace tilewright
