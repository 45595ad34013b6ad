// The tile of an int4 kernel, and the producer's end of its pipeline.
//
// The weights are the MMA's rows, as only that operand of wgmma can come from registers. A stage
// holds one step: two smem tiles of tokens, and then the records of the tile's slabs.
#pragma once

#include "csrc/common/cuda/pipeline.cuh"
#include "csrc/common/cuda/ptx/tma.cuh"
#include "csrc/gemm/cuda/int4/problem.h"

namespace tilewright::gemm::w4 {

constexpr int kMaxStages = 16;

// Each of a block's warpgroups multiplies `kSlabs` slabs by all its tokens.
template <class Type, int kTokenCount, int kWarpgroupCount, int kSlabCount = 1>
struct Tile {
  using T = Type;
  static constexpr int kTokens = kTokenCount, kWarpgroups = kWarpgroupCount, kSlabs = kSlabCount;
  static constexpr int kAllSlabs = kWarpgroups * kSlabs, kColumns = kAllSlabs * kSlabColumns;
  static constexpr int kWarps = 4 * kWarpgroups;
};

// By the whole block.
template <class Tile>
__device__ __forceinline__ void init_stages(PipelineStage (&stages)[kMaxStages]) {
  if (threadIdx.x < kMaxStages) {
    stages[threadIdx.x].init(1, Tile::kWarps * kWarpSize);
    fence_barrier_init();
  }
  __syncthreads();
}

// What fills the stages.
template <class Tile>
struct Feed {
  CUtensorMap tokens;
  const char* records;
  Layout layout;
  int slabs, token_rows;
  PipelineShape pipeline;

  // With as many stages as fit in `bytes`.
  Feed(const Problem& p, int bytes)
      : layout(p.layout),
        slabs(ceil_div(p.n, kSlabColumns)),
        token_rows(std::min(+Tile::kTokens, p.m)) {
    // TMA is slow to fill rows with zeros, and nothing reads the accumulators of absent tokens.
    tokens = map_operand(p, p.a, p.m, token_rows);
    const int record_bytes =
        round_up(Tile::kAllSlabs * layout.record_bytes(), SmemTile::kAlignment);
    pipeline.stage_rows = 2 * Tile::kTokens + record_bytes / SmemTile::kRowBytes;
    pipeline.stages = std::min(bytes / (pipeline.stage_rows * SmemTile::kRowBytes), +kMaxStages);
  }

  int shared_bytes() const { return pipeline.rows() * SmemTile::kRowBytes; }

  void retarget(const Matrix& a, const Matrix& b) {
    tilewright::retarget(tokens, a.data), records = static_cast<const char*>(b.data);
  }
};

// Of the result, and of K.
struct Work {
  int token, column, first_step, end_step;
};

// One thread.
template <class Tile>
class Producer {
 public:
  __device__ Producer(const Feed<Tile>& feed, PipelineStage* stages)
      : feed_(feed), pipeline_(stages, feed.pipeline) {}

  // Has the L2 fetch the start of the weights, which is safe ahead of `pdl_wait`.
  __device__ __forceinline__ void prefetch(const Work& work) const {
    constexpr int kSteps = 4;  // more would only hold up TMA
    prefetch_tensor_maps(feed_.tokens);
#pragma unroll 1
    for (int step = work.first_step; step < min(work.first_step + kSteps, work.end_step); ++step)
      tma_prefetch_1d(records(work, step), record_bytes(work));
  }

  __device__ __forceinline__ void load(const Work& work) {
#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step, pipeline_.advance()) {
      Mbarrier& full = pipeline_.producer_acquire();
      const SmemTile stage = smem_base().below(pipeline_.first_row());
      full.arrive_and_expect_tx(record_bytes(work) + 2 * feed_.token_rows * SmemTile::kRowBytes);
      tma_load_1d(stage.below(2 * Tile::kTokens).address, records(work, step), record_bytes(work),
                  full);
      unrolled<2>([&](int half) {
        const Coord3 at = {0, work.token, step * kStepK + half * SmemTile::kColumns};
        tma_load(stage.below(half * Tile::kTokens), feed_.tokens, at, full);
      });
    }
  }

 private:
  __device__ const char* records(const Work& work, int step) const {
    const int64_t first = int64_t{step} * feed_.slabs + work.column / kSlabColumns;
    return feed_.records + first * feed_.layout.record_bytes();
  }
  // A slab past the last is multiplied from what the stage held before, and never written.
  __device__ int record_bytes(const Work& work) const {
    return min(Tile::kAllSlabs, feed_.slabs - work.column / kSlabColumns) *
           feed_.layout.record_bytes();
  }

  const Feed<Tile>& feed_;
  Pipeline<DynamicState> pipeline_;
};

}  // namespace tilewright::gemm::w4
