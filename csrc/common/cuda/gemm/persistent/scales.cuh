// The warps that bring a persistent kernel's block scales. They end each stage.
#pragma once

#include "csrc/common/cuda/gemm/block_scales.cuh"
#include "csrc/common/cuda/gemm/persistent/tile.cuh"

namespace tilewright::gemm::persistent {

// The rows of an smem tile that they take, which leave the next stage aligned.
inline int rows_of_scales(int rows_of_a) {
  return ceil_div(scale_offset(rows_of_a), SmemTile::kAlignment) * 8;
}

__device__ __forceinline__ uint32_t first_scales(const Tile& tile) {
  return uniform(smem_base().below(tile.rows() + tile.columns).address);
}

// Warps 2 and 3, after `announce_init`.
__device__ __forceinline__ void load_scales(const Problem& p, const Tile& tile,
                                            const TileSchedule& schedule, Shared& shared,
                                            int warp) {
  // Each has made half of the mbarriers.
  named_barrier_sync(kScalesMayLoad, kScaleWarps * kWarpSize);
  Pipeline<DynamicState> pipeline = pipeline_of(tile, shared);
  TileScheduler scheduler(schedule, tile.worker());
  const SmemTile first = {first_scales(tile)};
  bool is_first = true;
  for (WorkTile work; scheduler.next(work); is_first = false) {
    const int row = (work.tile_m * tile.down + tile.place_down()) * tile.rows();
    const int column = (work.tile_n * tile.across + tile.place_across()) * tile.columns;
    ScaleCopier copier(p, work.batch, {row, tile.rows(), column, tile.columns}, work.first_step);
    if (is_first) copier.prefetch(), pdl_wait();
    copier.run(warp == 2, [&](auto copy) {
#pragma unroll 1
      for (int left = work.steps(); left > 0; --left, pipeline.advance())
        copy(first.below(pipeline.first_row()).address, pipeline.producer_acquire());
    });
  }
  cp_async_wait_all();
}

}  // namespace tilewright::gemm::persistent
