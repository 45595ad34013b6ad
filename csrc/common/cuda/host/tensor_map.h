// Tensor maps, which describe a tensor to TMA. One is encoded once for a signature, with no memory
// behind it, and `retarget` points a copy of it at each call's tensor.
#pragma once

#include <cstdint>
#include <cstring>

#include "csrc/common/cuda/host/driver.h"

namespace tilewright {

// Aligned, and never mapped: a kernel faults on a map that was not retargeted.
inline void* const kNoMemory = reinterpret_cast<void*>(1024);

// The last axis is contiguous, and strides count values. A copy moves `box` values along each axis,
// at most 128 bytes along the last. What lies outside arrives as zeros, and is not written.
template <int kRank>
CUtensorMap map_tensor(int value_bytes, const int64_t (&sizes)[kRank],
                       const int64_t (&strides)[kRank], const uint32_t (&box)[kRank],
                       CUtensorMapL2promotion fetch = CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                       CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_128B,
                       bool rounds_to_tf32 = false) {
  static const auto encode = TILEWRIGHT_DRIVER(cuTensorMapEncodeTiled);

  cuuint64_t extents[kRank], steps[kRank];
  cuuint32_t box_extents[kRank], ones[kRank];
  for (int axis = 0, from_last = kRank - 1; axis < kRank; ++axis, --from_last) {
    extents[from_last] = sizes[axis];
    steps[from_last] = sizes[axis] > 1 ? value_bytes * strides[axis] : 16;
    box_extents[from_last] = box[axis];
    ones[from_last] = 1;
  }
  const auto type = rounds_to_tf32     ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                    : value_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                       : CU_TENSOR_MAP_DATA_TYPE_UINT8;
  CUtensorMap map;
  check(encode(&map, type, kRank, kNoMemory, extents, steps + 1, box_extents, ones,
               CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, fetch, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing a tensor");
  return map;
}

// For 16-bit values [batch, row, head, column]. A copy moves an smem tile: `rows` rows of one head.
inline CUtensorMap map_heads(const int64_t (&sizes)[4], const int64_t (&strides)[4],
                             uint32_t rows) {
  return map_tensor(2, sizes, strides, {1, rows, 1, 64});
}

// For values of one or two bytes [batch, row, column]. A copy moves an smem tile of `rows` rows.
inline CUtensorMap map_matrices(uint32_t value_bytes, const int64_t (&sizes)[3],
                                int64_t batch_stride, int64_t row_stride, uint32_t rows) {
  return map_tensor(value_bytes, sizes, {batch_stride, row_stride, 1},
                    {1, rows, 128 / value_bytes});
}

// A map of all zeros stands for none, and stays so.
inline void retarget(CUtensorMap& map, const void* data) {
  static const auto replace_address = TILEWRIGHT_DRIVER(cuTensorMapReplaceAddress);
  static constexpr CUtensorMap kNone = {};
  if (std::memcmp(&map, &kNone, sizeof(map)) == 0) return;
  check(replace_address(&map, const_cast<void*>(data)), "pointing a tensor map at its tensor");
}

}  // namespace tilewright
