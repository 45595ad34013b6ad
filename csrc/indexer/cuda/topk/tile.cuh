// What the warps of a scoring block share: its queries' sequences, and a pipeline of stages of
// keys.
#pragma once

#include "csrc/common/cuda/pipeline.cuh"
#include "csrc/common/cuda/ptx/ld_st.cuh"
#include "csrc/common/cuda/ptx/wgmma.cuh"
#include "csrc/indexer/cuda/topk/params.h"

namespace tilewright::indexer::topk {

constexpr int kStages = kWarpgroupSize / kWarpSize;  // one for each warp that loads

template <int kHeads_, int kConsumers_>
struct Config {
  static constexpr int kHeads = kHeads_, kConsumers = kConsumers_;
  static constexpr int kConsumerQueries = kConsumerColumns / kHeads,
                       kQueries = kConsumers * kConsumerQueries;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroupSize;
  static constexpr int kSharedBytes =
      (kStages * kStageKeys + kConsumers * kConsumerColumns) * SmemTile::kRowBytes +
      SmemTile::kAlignment;
};

__device__ __forceinline__ SmemTile keys_smem(int stage) {
  return smem_base().below(stage * kStageKeys);
}
__device__ __forceinline__ SmemTile queries_smem(int consumer) {
  return keys_smem(kStages).below(consumer * kConsumerColumns);
}

struct alignas(8) KeyNote {
  uint16_t scale;     // fp16
  uint32_t presence;  // all ones, or zero if the key's page is not in the cache
};

struct Stage : PipelineStage {
  KeyNote notes[kStageKeys];
};

// A query's sequence, and how many of its keys the query sees: none if it has no sequence.
struct alignas(8) Owner {
  int visible, sequence;
};

// A warp starts to copy 32 rows of codes to an smem tile, eight lanes to a row. Each lane names
// one. What lies past a row's end becomes zeros, as does all of a row that is null.
__device__ __forceinline__ void copy_rows(SmemTile smem, const int8_t* own_row,
                                          const Codes& codes) {
  const int vector = lane_index() % 8, count = codes.length - 16 * vector;
  const auto row_of = [&](int lane) {
    return reinterpret_cast<const int8_t*>(
        __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(own_row), lane));
  };
  if (codes.in_vectors) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int lane = 4 * i + lane_index() / 8;
      const int8_t* row = row_of(lane);
      const bool exists = row && count > 0;
      cp_async(smem.vector(lane, vector), exists ? row + 16 * vector : codes.data, 16 * exists);
    }
    return;
  }
#pragma unroll 1
  for (int lane = lane_index() / 8; lane < kWarpSize; lane += 4) {
    const int8_t* row = row_of(lane);
#pragma unroll 1
    for (int i = 0; i < 16; ++i) {
      const int code = row && i < count ? __ldcg(row + (16 * vector + i) * codes.strides[2]) : 0;
      asm volatile("st.shared.b8 [%0], %1;" ::"r"(smem.vector(lane, vector) + i), "r"(code)
                   : "memory");
    }
  }
}

__device__ __forceinline__ float widen(uint16_t half) { return __ushort_as_half(half); }

// The block's queries, and its part of their keys.
template <class C>
struct Tile {
  const TopKParams& p;
  Owner* owners;
  int first_row, part;  // rows count from the batch's first

  __device__ Tile(const TopKParams& p, Owner* owners) : p(p), owners(owners) {
    const int tiles = gridDim.x / p.plan.parts;
    first_row = blockIdx.x % tiles * C::kQueries, part = blockIdx.x / tiles;
  }

  __device__ int queries() const { return min(p.rows - first_row, C::kQueries); }
  __device__ int64_t token(int query) const { return p.first_token + first_row + query; }

  // For the whole block, with `owners` all zeros. It goes through every sequence, since a search by
  // halving would trust the bounds to rise.
  __device__ void find_owners() const {
#pragma unroll 1
    for (int sequence = threadIdx.x; sequence < p.sequences; sequence += C::kThreads) {
      const int64_t begin = read_index(p.bounds, sequence),
                    end = read_index(p.bounds, sequence + 1);
      const int64_t length = read_index(p.lengths, sequence);
      if (begin < 0 || end <= begin || end > p.tokens || length <= 0 || length > p.room) continue;
#pragma unroll 1
      for (int64_t t = max(max(begin, end - length), token(0)); t < min(end, token(queries())); ++t)
        atomicMax(reinterpret_cast<unsigned long long*>(owners + (t - token(0))),
                  int64_t{sequence} << 32 | (length - (end - 1 - t)));
    }
  }

  // Neighbouring queries of one sequence, and the stages of its keys that fall to this block.
  struct Run {
    int first_query, last_query;
    int sequence, length;
    int begin, end;
  };

  template <class Visit>
  __device__ void for_each_run(Visit visit) const {
#pragma unroll 1
    for (int first = 0, last = 0; first < C::kQueries; first = ++last) {
      if (!owners[first].visible) continue;
      while (last + 1 < C::kQueries && owners[last + 1].visible &&
             owners[last + 1].sequence == owners[first].sequence)
        ++last;
      const int length = owners[last].visible, stages = ceil_div(length, kStageKeys);
      const int share = max(ceil_div(stages, p.plan.parts), p.plan.min_stages);
      const int begin = min(part * share, stages), end = min(begin + share, stages);
      visit(uniform(Run{first, last, owners[last].sequence, length, begin, end}));
    }
  }
};

}  // namespace tilewright::indexer::topk
