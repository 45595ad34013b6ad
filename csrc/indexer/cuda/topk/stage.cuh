// The shared memory of a scoring block: a ring of stages of keys, and each consumer's queries.
#pragma once

#include "csrc/common/cuda/pipeline.cuh"
#include "csrc/common/cuda/ptx/wgmma.cuh"
#include "csrc/indexer/cuda/topk/params.h"

namespace tilewright::indexer::topk {

constexpr int kStageKeys = 64;
constexpr int kConsumers = 3;
constexpr int kScoreThreads = (kConsumers + 1) * kWarpgroupSize;
constexpr int kHeadColumns = 128;  // queries times heads, that a consumer scores

// A multiple of `kConsumers`: whoever takes every third stage then never skips a phase of one.
constexpr int kStages = 12;

template <class Code_, int kHeads_>
struct Config {
  using Code = Code_;
  static constexpr bool kIsFp8 = std::is_same_v<Code, e4m3>;
  using Scale = std::conditional_t<kIsFp8, float, fp16>;
  static constexpr int kHeads = kHeads_, kConsumerQueries = kHeadColumns / kHeads;
  // In fp8 these come before the heads: see topk/queries.cuh.
  static constexpr int kLinearColumns = kIsFp8 ? 4 * kConsumerQueries : 0;
  static constexpr int kColumns = kLinearColumns + kHeadColumns;
  static constexpr int kSharedBytes =
      (kStages * kStageKeys + 2 * kConsumers * kColumns) * SmemTile::kRowBytes +
      SmemTile::kAlignment;

  struct Stage : PipelineStage {
    alignas(16) Scale scales[kStageKeys];
    uint32_t present[2];  // a bit for each copy, or each key if there are none: is it in the cache?
  };
  using Ring = Pipeline<StaticState<kStages>, Stage>;

  __device__ static SmemTile keys_smem(int stage) { return smem_base().below(stage * kStageKeys); }
  __device__ static SmemTile queries_smem(int consumer, int buffer) {
    return keys_smem(kStages).below((2 * consumer + buffer) * kColumns);
  }
};

// A warp starts to copy 32 rows of codes to an smem tile, eight lanes to a row. Each lane names
// one. What lies past a row's end becomes zeros, as does all of a row that is null.
__device__ __forceinline__ void copy_rows(SmemTile smem, const int8_t* own_row,
                                          const Codes& codes) {
  const uint32_t own = lane_index(unhoisted(threadIdx.x));
  const int vector = own % 8, count = codes.length - 16 * vector;
  const auto row_of = [&](int lane) {
    return reinterpret_cast<const int8_t*>(
        __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(own_row), lane));
  };
  if (codes.in_vectors) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int lane = 4 * i + own / 8;
      const int8_t* row = row_of(lane);
      const bool exists = row && count > 0;
      cp_async(smem.vector(lane, vector), exists ? row + 16 * vector : codes.data, 16 * exists);
    }
    return;
  }
#pragma unroll 1
  for (int first = 0; first < kWarpSize; first += 4) {
    const int lane = first + own / 8;
    const int8_t* row = row_of(lane);
#pragma unroll 1
    for (int i = 0; i < 16; ++i) {
      const int code = row && i < count ? __ldcg(row + (16 * vector + i) * codes.strides[2]) : 0;
      asm volatile("st.shared.b8 [%0], %1;" ::"r"(smem.vector(lane, vector) + i), "r"(code)
                   : "memory");
    }
  }
}

}  // namespace tilewright::indexer::topk
