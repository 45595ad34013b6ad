// A producer is the warp that owns one stage of the pipeline, and so brings every fourth 128 keys.
// TMA moves them if it can. Otherwise each goes by itself, so pages may have any size.
#pragma once

#include "csrc/common/cuda/ptx/tma.cuh"
#include "csrc/indexer/cuda/topk/tile.cuh"

namespace tilewright::indexer::topk {

template <class C>
class Producer {
  static constexpr int kOwnKeys = kStageKeys / kWarpSize;
  using Notes = KeyNote[kOwnKeys];

 public:
  __device__ Producer(const Tile<C>& tile, Stage* stages)
      : p_(tile.p), tile_(tile), pipeline_(stages, warp_in_group()) {}

  __device__ void run() {
    int stages_before = 0;
    tile_.for_each_run([&](const Run& run) {
      int number = run.begin + ((pipeline_.index() - stages_before) & (kStages - 1));
      stages_before += run.end - run.begin;
      look_up(run, number);
#pragma unroll 1
      for (; number < run.end; number += kStages, pipeline_.advance()) {
        Mbarrier& full = pipeline_.producer_acquire();
        Notes notes;
        start_copies(notes, full);
        look_up(run, number + kStages);
#pragma unroll
        for (int i = 0; i < kOwnKeys; ++i)
          pipeline_.stage().notes[i * kWarpSize + lane_index()] = notes[i];
        if (!p_.plan.keys_in_copy) cp_async_wait<0>(), fence_async_proxy();
        full.arrive_and_expect_tx(p_.plan.keys_in_copy ? kOwnKeys * SmemTile::kRowBytes : 0);
      }
    });
  }

 private:
  using Run = typename Tile<C>::Run;

  // Places past the sequence's end look up its last key, so that the table is read in bounds.
  __device__ void look_up(const Run& run, int number) {
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) {
      const uint32_t key = min(number * kStageKeys + i * kWarpSize + lane_index(), run.length - 1);
      blocks_[i] = read_index(p_.table, run.sequence, key / p_.page);
      rows_[i] = key % p_.page;
    }
  }

  __device__ void start_copies(Notes& notes, Mbarrier& full) const {
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) {
      const bool is_present = static_cast<uint64_t>(blocks_[i]) < p_.blocks;
      const auto place = [&](const auto& cache) {
        return cache.data + blocks_[i] * cache.strides[0] + rows_[i] * cache.strides[1];
      };
      notes[i] = {is_present ? __ldcg(place(p_.key_scales)) : uint16_t{}, is_present ? ~0u : 0};
      const SmemTile smem = keys_smem(pipeline_.index()).below(i * kWarpSize);
      if (!p_.plan.keys_in_copy) {
        copy_rows(smem, is_present ? place(p_.keys) : nullptr, p_.keys);
      } else if (((i * kWarpSize + lane_index()) & (p_.plan.keys_in_copy - 1)) == 0) {
        const Coord3 coord = {is_present ? int(blocks_[i]) : 0, rows_[i], 0};
        tma_load(smem.below(lane_index()), p_.key_map, coord, full);
      }
    }
    cp_async_commit();
  }

  const TopKParams& p_;
  const Tile<C>& tile_;
  Pipeline<OneStageState, Stage> pipeline_;
  // Where the lane's keys of the next stage lie.
  int64_t blocks_[kOwnKeys];
  int rows_[kOwnKeys];
};

}  // namespace tilewright::indexer::topk
