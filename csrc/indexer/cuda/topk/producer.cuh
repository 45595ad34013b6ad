// A producer is a warp that fills every third stage. TMA moves the keys and their scales if it can.
// Otherwise each goes by itself, so pages may have any size and strides.
#pragma once

#include "csrc/common/cuda/ptx/tma.cuh"
#include "csrc/indexer/cuda/topk/schedule.cuh"

namespace tilewright::indexer::topk {

constexpr int kProducers = kConsumers;

template <class C>
class Producer {
  using Scale = typename C::Scale;

 public:
  __device__ Producer(const TopKParams& p, typename C::Stage* stages, int index)
      : p_(p), ring_(stages), skipped_(index) {
    ring_.advance(index);
  }

  __device__ void run(const Task& task) {
    const int first = task.begin + skipped_;
    skipped_ = (p_.keys_in_copy ? copy_by_tma(task, first) : copy_by_key(task, first)) - task.end;
  }

  // For one warp of each block, while the kernel ahead ends. The L2 fetches the first keys of every
  // sequence, by the lengths and the table as they then are: a wrong guess costs only bandwidth.
  __device__ void prefetch() const {
    constexpr int kCopiesOfABlock = 8;
    if (!p_.keys_in_copy || !p_.sequences || lane_index() >= kCopiesOfABlock) return;
    const uint32_t copy = lane_index() * gridDim.x + blockIdx.x;
    const int sequence = copy % p_.sequences, key = copy / p_.sequences * p_.keys_in_copy;
    if (key >= p_.room) return;
    const int64_t length = read_index(p_.lengths, sequence);
    const Place place = look_up({sequence, 0, 0, p_.room, 0, 0}, key);
    if (key >= length || !place.is_present) return;
    tma_prefetch(p_.key_map, Coord3{int(place.block), place.row, 0});
    tma_prefetch_1d(scale_at(place), p_.keys_in_copy * sizeof(Scale));
  }

 private:
  // Where a key lies. One whose page is not in the cache gets block 0.
  struct Place {
    int64_t block;
    int row;
    bool is_present;
  };

  // Keys past the sequence's end take the page of its last, so that the table is read in bounds.
  __device__ Place look_up(const Task& task, uint32_t key) const {
    const int64_t block = read_index(p_.table, task.sequence, min(key, task.length - 1u) / p_.page);
    const bool is_present = static_cast<uint64_t>(block) < p_.blocks;
    return {is_present ? block : 0, int(key % p_.page), is_present};
  }

  __device__ const Scale* scale_at(const Place& place) const {
    return static_cast<const Scale*>(p_.key_scales.data) + place.block * p_.key_scales.strides[0] +
           place.row * p_.key_scales.strides[1];
  }

  // Both return the number of the stage that would come next. Here each lane looks up one copy,
  // which covers up to 32 stages.
  __device__ int copy_by_tma(const Task& task, int number) {
    const int keys = p_.keys_in_copy, copies = kStageKeys >> (31 - __clz(keys));
    const int own_turn = lane_index() * keys / kStageKeys,
              own_key = lane_index() * keys % kStageKeys;
    // A sequence with one tile reads its keys once, and they must not push scores out of the L2.
    const uint64_t policy = Schedule<C>::is_narrow(task.queries) ? evict_first() : evict_normally();
#pragma unroll 1
    while (number < task.end) {
      const Place place = look_up(task, (number + own_turn * kProducers) * kStageKeys + own_key);
      const Scale* const scales = scale_at(place);
      const uint32_t present = __ballot_sync(kAllLanes, place.is_present);
#pragma unroll 1
      for (int lane = 0; lane < kWarpSize && number < task.end; lane += copies) {
        Mbarrier& full = ring_.producer_acquire();
        auto& stage = ring_.stage();
        if (lane_index() == 0) stage.present[0] = present >> lane;
        full.arrive_and_expect_tx(kStageKeys / kWarpSize * (SmemTile::kRowBytes + sizeof(Scale)));
        if (static_cast<uint32_t>(lane_index() - lane) < copies) {
          tma_load(C::keys_smem(ring_.index()).below(own_key), p_.key_map,
                   {int(place.block), place.row, 0}, full, policy);
          tma_load_1d(shared_address(stage.scales + own_key), scales, keys * sizeof(Scale), full);
        }
        __syncwarp();
        number += kProducers, ring_.advance(kProducers);
      }
    }
    return number;
  }

  __device__ int copy_by_key(const Task& task, int number) {
#pragma unroll 1
    for (; number < task.end; number += kProducers, ring_.advance(kProducers)) {
      Mbarrier& full = ring_.producer_acquire();
#pragma unroll
      for (int first = 0; first < kStageKeys; first += kWarpSize) {
        const Place place = look_up(task, number * kStageKeys + first + lane_index());
        const int8_t* const codes =
            p_.keys.data + place.block * p_.keys.strides[0] + place.row * p_.keys.strides[1];
        copy_rows(C::keys_smem(ring_.index()).below(first), place.is_present ? codes : nullptr,
                  p_.keys);
        ring_.stage().scales[first + lane_index()] =
            place.is_present ? __ldcg(scale_at(place)) : Scale{};
        const uint32_t present = __ballot_sync(kAllLanes, place.is_present);
        if (lane_index() == 0) ring_.stage().present[first / kWarpSize] = present;
      }
      cp_async_wait_all(), fence_async_proxy();
      full.arrive();
    }
    return number;
  }

  const TopKParams& p_;
  typename C::Ring ring_;
  int skipped_;  // of the next task's stages, before this warp's first
};

}  // namespace tilewright::indexer::topk
