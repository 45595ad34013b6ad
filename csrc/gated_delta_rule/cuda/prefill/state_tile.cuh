// Moves a state tile, which is a block's 64 columns of one state, between memory and an accumulator
// that holds it transposed.
//
// A mapped tensor goes through a stage, as four smem tiles of 64 x 32 fp32 values: two smem tiles
// down and two across if V is contiguous, and four across if K is. Any other goes value by value.
#pragma once

#include "csrc/common/cuda/ptx/tma.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/stages.cuh"

namespace tilewright::gated_delta_rule::prefill {

using StateTile = Accumulator<kDim>;

constexpr int kSmemTilesOfState = 4;

__device__ __forceinline__ bool keys_adjoin(const StateTensor& tensor) {
  return tensor.view.strides[2] == 1;
}

// Calls `visit` with the tensor's map, and the coord and number of each of a state tile's smem
// tiles.
template <class Visit>
__device__ __forceinline__ void for_each_smem_tile(const PrefillParams& p, StateRow at, int head,
                                                   Visit visit) {
  const StateTensor& tensor = p.states[at.kind];
#pragma unroll 1
  for (int i = 0; i < kSmemTilesOfState; ++i) {
    const Coord4 coord = keys_adjoin(tensor)
                             ? Coord4{at.row, own_column(), head, 64 * i}
                             : Coord4{at.row, i / 2 * 64, head, 2 * own_column() + i % 2 * 64};
    visit(tensor.map, coord, i);
  }
}

// The upper of the lane's two rows of the accumulator.
__device__ __forceinline__ int own_row() { return warp_index() % 4 * 16 + lane_row(); }

// Calls `visit` with each of the lane's values, and its address in the stage.
template <class Visit>
__device__ __forceinline__ void for_each_staged(StateTile& tile, const StateTensor& tensor,
                                                StageTiles tiles, Visit visit) {
  const auto address = [&](int tile, int row, int column) {
    return tiles.state(tile + column / 32).vector(row, column / 4) + column % 4 * 4;
  };
  const int row = unhoisted(own_row()), key = unhoisted(2 * lane_part());
  if (keys_adjoin(tensor)) {
#pragma unroll
    for (int quad = 0; quad < kDim / 8; ++quad) {
      const uint32_t first = address(0, row, quad % 4 * 8 + key) + quad / 4 * kTileBytes;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        visit(tile[4 * quad + i], first + i / 2 * 8 * SmemTile::kRowBytes + i % 2 * 4);
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t first = address(0, key + i % 2, row + i / 2 * 8);
#pragma unroll
    for (int quad = 0; quad < kDim / 8; ++quad) {
      visit(tile[4 * quad + i],
            first + quad / 8 * 2 * kTileBytes + quad % 8 * 8 * SmemTile::kRowBytes);
    }
  }
}

__device__ __forceinline__ void read_staged(StateTile& tile, const StateTensor& tensor,
                                            StageTiles tiles) {
  for_each_staged(tile, tensor, tiles, [](float& value, uint32_t address) {
    asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
  });
}

__device__ __forceinline__ void write_staged(StateTile& tile, const StateTensor& tensor,
                                             StageTiles tiles) {
  for_each_staged(tile, tensor, tiles, [](float value, uint32_t address) {
    asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
  });
}

// Calls `visit` with each of the lane's values, and a pointer to its place in memory.
template <class Visit>
__device__ __forceinline__ void for_each_in_memory(StateTile& tile, const PrefillParams& p,
                                                   int kind, int row, int head, Visit visit,
                                                   int column = own_column()) {
  const TensorView<>& view = p.states[kind].view;
  const int64_t k_stride = view.strides[2], v_stride = view.strides[3];
  const int64_t first = row * view.strides[0] + head * view.strides[1] +
                        2 * lane_part() * k_stride + (column + own_row()) * v_stride;
  const auto walk = [&](auto* place) {
#pragma unroll
    for (int quad = 0; quad < kDim / 8; ++quad) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        visit(tile[4 * quad + i], place + i / 2 * 8 * v_stride + i % 2 * k_stride);
      place += 8 * k_stride;
    }
  };
  if (view.is_wide) {
    walk(static_cast<float*>(view.data) + first);
  } else if (p.state_is_fp16) {
    walk(static_cast<fp16*>(view.data) + first);
  } else {
    walk(static_cast<bf16*>(view.data) + first);
  }
}

__device__ __forceinline__ void fill_identity(StateTile& tile) {
  const int one = unhoisted(own_column() + own_row() - 2 * lane_part());
#pragma unroll
  for (int quad = 0; quad < kDim / 8; ++quad) {
#pragma unroll
    for (int i = 0; i < 4; ++i) tile[4 * quad + i] = 8 * (quad - i / 2) + i % 2 == one;
  }
}

// To 64 columns from `first` on, each of which is contiguous.
__device__ __forceinline__ void write_columns(const StateTile& tile, float* first) {
  float2* place = reinterpret_cast<float2*>(first + own_row() * kDim) + lane_part();
#pragma unroll
  for (int i = 0; i < kDim / 2; i += 4) {
    __stcg(place, {tile[i], tile[i + 1]}), __stcg(place + 4 * kDim, {tile[i + 2], tile[i + 3]});
    place += 4;
  }
}

__device__ __forceinline__ void read_columns(StateTile& tile, const float* first) {
  const float2* place = reinterpret_cast<const float2*>(first + own_row() * kDim) + lane_part();
#pragma unroll
  for (int i = 0; i < kDim / 2; i += 2) {
    const float2 pair = __ldcg(place + i / 4 * 4 + i / 2 % 2 * 4 * kDim);
    tile[i] = pair.x, tile[i + 1] = pair.y;
  }
}

}  // namespace tilewright::gated_delta_rule::prefill
