// Describes a tensor to TMA. Its device must be current: see `DeviceGuard`.
#pragma once

#include "csrc/common/cuda/host/launch.h"

namespace tilewright {

// The last axis is contiguous, and strides count values. A copy moves `box` values along each axis,
// at most 128 bytes along the last. What lies outside arrives as zeros, and is not written.
template <int kRank>
CUtensorMap map_tensor(const void* data, int value_bytes, const int64_t (&sizes)[kRank],
                       const int64_t (&strides)[kRank], const uint32_t (&box)[kRank],
                       CUtensorMapL2promotion fetch) {
  static const auto encode = TILEWRIGHT_DRIVER(cuTensorMapEncodeTiled);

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
  check(encode(&map, type, kRank, const_cast<void*>(data), extents, steps + 1, box_extents, ones,
               CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, fetch,
               CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing a tensor");
  return map;
}

// For 16-bit values [batch, row, head, column]. A copy brings an smem tile: `rows` rows of one
// head.
inline CUtensorMap map_heads(const void* data, const int64_t (&sizes)[4],
                             const int64_t (&strides)[4], uint32_t rows) {
  return map_tensor(data, 2, sizes, strides, {1, rows, 1, 64}, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

// For values of one or two bytes [batch, row, column]. A copy moves an smem tile of `rows` rows.
inline CUtensorMap map_matrices(const void* data, uint32_t value_bytes, const int64_t (&sizes)[3],
                                int64_t batch_stride, int64_t row_stride, uint32_t rows) {
  return map_tensor(data, value_bytes, sizes, {batch_stride, row_stride, 1},
                    {1, rows, 128 / value_bytes}, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

}  // namespace tilewright
