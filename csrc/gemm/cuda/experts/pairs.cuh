// Finds the experts of pairs, and sorts a few of them with no table.
#pragma once

#include <climits>

#include "csrc/common/cuda/ptx/ld_st.cuh"
#include "csrc/common/cuda/warp.cuh"
#include "csrc/gemm/cuda/experts/routing.h"

namespace tilewright::gemm {

// Of the pairs `first`, `first + step` and so on. Padding, and what lies from `end` on, get the
// expert after the last.
template <int kCount>
__device__ __forceinline__ void read_experts(const Sorting& p, int first, int step, int end,
                                             int (&experts)[kCount]) {
  uint64_t ids[kCount];
  unrolled<kCount>([&](int i) {
    const int pair = first + i * step;
    const uint32_t top_k = p.top_k;
    ids[i] = pair < end ? read_index(p.topk_ids, pair / top_k, pair % top_k) : -1;
  });
  if (p.expert_map.data) {
    unrolled<kCount>(
        [&](int i) { ids[i] = ids[i] < p.mapped_experts ? read_index(p.expert_map, ids[i]) : -1; });
  }
  unrolled<kCount>([&](int i) { experts[i] = ids[i] < p.experts ? ids[i] : p.experts; });
}

__device__ __forceinline__ void write_place(const Sorting& p, uint32_t pair, int place,
                                            bool is_live) {
  const int token = pair / p.top_k, choice = pair % p.top_k;
  if (p.gather.data) p.gather.data[place * p.gather.strides[0]] = is_live ? token : -1;
  p.places.data[token * p.places.strides[0] + choice * p.places.strides[1]] = is_live ? place : -1;
}

// Every block holds all pairs, as keys that order them. A pair's place, or an expert's offset, is
// then the count of smaller keys, and a warp finds 8 of those at once.
class FewPairs {
 public:
  static constexpr int kThreads = 256, kAtOnce = 8;

  // Those that `sort` needs.
  __host__ __device__ static int count_blocks(const Sorting& p) {
    return ceil_div(p.experts + 1 + p.pairs, kThreads / kWarpSize * kAtOnce);
  }

  // For the whole block.
  __device__ __forceinline__ explicit FewPairs(const Sorting& p) : p_(p) {
    __shared__ alignas(16) int keys[kFewPairs];
    const auto read = [&](auto count) {
      int experts[count];
      read_experts(p, threadIdx.x, kThreads, p.pairs, experts);
      unrolled<count>([&](int i) {
        const int pair = i * kThreads + threadIdx.x;
        keys[pair] = experts[i] * kFewPairs + pair;
      });
    };
    if (p.pairs <= kThreads) {
      read(std::integral_constant<int, 1>());
    } else {
      read(std::integral_constant<int, kFewPairs / kThreads>());
    }
    keys_ = keys;
    __syncthreads();
  }

  // Writes this block's share of the results.
  __device__ __forceinline__ void sort(int block) const {
    const int task = (block * kThreads + threadIdx.x) / kWarpSize * kAtOnce + threadIdx.x % kAtOnce;
    const int pair = task - p_.experts - 1;
    const int key = pair < 0 ? task * kFewPairs : pair < p_.pairs ? keys_[pair] : 0;
    const int place = count_below(key);
    if (lane_index() >= kAtOnce || pair >= p_.pairs) return;
    if (pair >= 0) return write_place(p_, pair, place, is_live(key));
    p_.offsets.data[task * p_.offsets.strides[0]] = place;
  }

  // Or -1. For a whole warp, whose lanes ask as its first 8 do.
  __device__ __forceinline__ int place_of(int token, int choice) const {
    const int key = choice < p_.top_k ? keys_[token * p_.top_k + choice] : INT_MAX;
    const int place = count_below(key);
    return is_live(key) ? place : -1;
  }

 private:
  __device__ bool is_live(int key) const { return key < p_.experts * kFewPairs; }

  __device__ __forceinline__ int count_below(int own_key) const {
    int asked[kAtOnce], counts[kAtOnce] = {}, own_count = 0;
    unrolled<kAtOnce>([&](int i) { asked[i] = __shfl_sync(kAllLanes, own_key, i); });
#pragma unroll 1
    for (int first = 0; first < p_.pairs; first += 4 * kWarpSize) {
      const int4 k = reinterpret_cast<const int4*>(keys_ + first)[lane_index()];
      unrolled<kAtOnce>([&](int i) {
        counts[i] += (k.x < asked[i]) + (k.y < asked[i]) + (k.z < asked[i]) + (k.w < asked[i]);
      });
    }
    unrolled<kAtOnce>([&](int i) {
      const int count = __reduce_add_sync(kAllLanes, counts[i]);
      if (threadIdx.x % kAtOnce == i) own_count = count;
    });
    return own_count;
  }

  const Sorting& p_;
  const int* keys_;
};

}  // namespace tilewright::gemm
