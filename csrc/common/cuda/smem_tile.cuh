// The layout of tiles in shared memory that TMA and wgmma share: the 128-byte swizzle.
#pragma once

#include <cstdint>

#include "csrc/common/cuda/ptx/ld_st.cuh"

namespace tilewright {

// Rows of 64 16-bit values, from a 1024-byte boundary. Each row's eight vectors are permuted by the
// row's index, as the tensor cores expect, so that neither a row nor a column has bank conflicts.
struct SmemTile {
  static constexpr int kColumns = 64;
  static constexpr int kRowBytes = 128;
  static constexpr int kAlignment = 1024;

  uint32_t address;

  __device__ uint32_t vector(int row, int index) const {
    return address + row * kRowBytes + ((index ^ row) & 7) * 16;
  }
  // The smem tile that starts `rows` rows on, a multiple of 8.
  __device__ SmemTile below(int rows) const { return {address + rows * kRowBytes}; }
};

// The first smem tile of the block's dynamic shared memory, which needs `SmemTile::kAlignment`
// spare bytes.
__device__ __forceinline__ SmemTile smem_base() {
  extern __shared__ uint8_t dynamic_bytes[];
  return {(shared_address(dynamic_bytes) + SmemTile::kAlignment - 1) &
          ~(SmemTile::kAlignment - 1u)};
}

}  // namespace tilewright
