// Where a query or a key goes.
#pragma once

#include "csrc/indexer/cuda/prolog/quantiser.cuh"

namespace tilewright::indexer {

// A token's slot, or -1 if it is to store no key.
__device__ __forceinline__ int live_slot(const Cache& cache, int token, int angle_row) {
  const int64_t slot = read_index(cache.slots, token);
  return angle_row >= 0 && slot >= 0 && slot < cache.size ? slot : -1;
}

// A row of a `Quantised`: a token and a head, or a block and a place in its page.
struct Row {
  uint32_t major, minor;

  __device__ static Row of_slot(const Cache& cache, uint32_t slot) {
    return {slot / cache.page, slot % cache.page};
  }

  __device__ uint8_t* codes(const Quantised& rows) const {
    return rows.codes.data + offset(rows.codes);
  }

  template <class Scale>
  __device__ Scale& scale(const Quantised& rows) const {
    return static_cast<Scale*>(rows.scales.data)[offset(rows.scales)];
  }

  template <class View>
  __device__ int64_t offset(const View& view) const {
    return major * view.strides[0] + minor * view.strides[1];
  }
};

// Four neighbouring codes of a key, at any stride and alignment.
__device__ __forceinline__ void scatter_codes(const Cache& cache, uint8_t* row, int column,
                                              uint32_t four) {
#pragma unroll 1
  for (int i = 0; i < 4; ++i) row[(column + i) * cache.codes.strides[3]] = four >> 8 * i;
}

}  // namespace tilewright::indexer
