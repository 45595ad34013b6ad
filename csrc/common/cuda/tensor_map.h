// Describes a tensor to the copy engine (TMA). The driver is reached through the runtime, so that
// an extension loads on a machine with no driver.
#pragma once

#include <cuda.h>

#include "csrc/common/cuda/launch.h"

namespace tilewright {

// Makes a device current for the driver's own functions, which a new thread has no context for.
class DriverContext {
 public:
  explicit DriverContext(int device) : guard_(device) {
    thread_local bool has_context = false;
    if (!has_context) check(cudaSetDevice(device), "selecting the device");
    has_context = true;
  }

 private:
  DeviceGuard guard_;
};

// The last axis is contiguous, and strides count values. A copy moves `box` values along each axis,
// at most 128 bytes along the last. What lies outside arrives as zeros, and is not written.
template <int kRank>
CUtensorMap map_tensor(const void* data, int value_bytes, const int64_t (&sizes)[kRank],
                       const int64_t (&strides)[kRank], const uint32_t (&box)[kRank],
                       CUtensorMapL2promotion fetch) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault),
          "finding the driver's tensor maps");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();

  cuuint64_t extents[kRank], steps[kRank];
  cuuint32_t box_extents[kRank], ones[kRank];
  for (int axis = 0, from_last = kRank - 1; axis < kRank; ++axis, --from_last) {
    extents[from_last] = sizes[axis];
    steps[from_last] = sizes[axis] > 1 ? value_bytes * strides[axis] : 16;
    box_extents[from_last] = box[axis];
    ones[from_last] = 1;
  }
  const auto type =
      value_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT8;
  CUtensorMap map;
  const CUresult status =
      encode(&map, type, kRank, const_cast<void*>(data), extents, steps + 1, box_extents, ones,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, fetch,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("tilewright: describing a tensor: driver error " +
                             std::to_string(status));
  }
  return map;
}

// For 16-bit values [batch, row, head, column]. A copy brings a panel: `rows` rows of one head.
inline CUtensorMap map_panels(const void* data, const int64_t (&sizes)[4],
                              const int64_t (&strides)[4], uint32_t rows) {
  return map_tensor(data, 2, sizes, strides, {1, rows, 1, 64}, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

// For values of one or two bytes [batch, row, column]. A copy moves a panel of `rows` rows.
inline CUtensorMap map_matrices(const void* data, uint32_t value_bytes, const int64_t (&sizes)[3],
                                int64_t batch_stride, int64_t row_stride, uint32_t rows) {
  return map_tensor(data, value_bytes, sizes, {batch_stride, row_stride, 1},
                    {1, rows, 128 / value_bytes}, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

}  // namespace tilewright
