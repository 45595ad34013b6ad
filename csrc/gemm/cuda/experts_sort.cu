// A stable counting sort of pairs by expert, in one block or one cluster. Padding counts as an
// expert after the last.
//
// Each warp counts a run of pairs in its own row of a table. Sums down the table, over the blocks
// and over the experts turn each count into the place of the warp's first such pair.
#include <algorithm>

#include "csrc/common/cuda/ptx/ld_st.cuh"
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/common/cuda/warp.cuh"
#include "csrc/gemm/cuda/experts/routing.h"

namespace tilewright::gemm {
namespace {

constexpr int kMaxThreads = 1024, kMaxCluster = 8;

// The pairs of a warp, of which each lane holds `kHeld` at a time.
template <int kHeld>
class Run {
 public:
  __device__ explicit Run(const Sorting& p) : p_(p) {
    const int start = (blockIdx.x * p.warps + warp_index()) * p.turns * kWarpSize;
    first_ = start + lane_index();
    end_ = warp_index() < p.warps ? min(start + p.turns * kWarpSize, p.pairs) : 0;
  }

  // It ends with the first pairs in hand.
  __device__ __forceinline__ void count(int* counts) {
    for (int turn = (p_.turns - 1) / kHeld * kHeld; turn >= 0; turn -= kHeld) {
      read(turn);
      unrolled<kHeld>([&](int i) {
        if (pair(turn + i) < end_) atomicAdd(counts + experts_[i], 1);
      });
    }
  }

  // `starts` has the block's first place for each expert, and `earlier` this warp's beyond that.
  __device__ __forceinline__ void place(const int* starts, int* earlier) {
    for (int turn = 0; turn < p_.turns; turn += kHeld) {
      if (turn) read(turn);
      unrolled<kHeld>([&](int i) {
        const bool is_mine = pair(turn + i) < end_;
        const uint32_t lanes = __ballot_sync(kAllLanes, is_mine);
        if (!lanes) return;
        const int expert = experts_[i];
        const uint32_t peers = lanes & lanes_with(expert);
        const int rank = earlier[expert] + __popc(peers & ((1u << lane_index()) - 1));
        __syncwarp();
        if (peers >> lane_index() == 1) earlier[expert] = rank + 1;
        __syncwarp();
        if (is_mine) write(pair(turn + i), starts[expert] + rank, expert < p_.experts);
      });
    }
  }

 private:
  __device__ int pair(int turn) const { return first_ + turn * kWarpSize; }

  __device__ __forceinline__ void read(int turn) {
    uint64_t ids[kHeld];
    unrolled<kHeld>([&](int i) {
      const uint32_t at = pair(turn + i);
      ids[i] = pair(turn + i) < end_ ? read_index(p_.topk_ids, at / p_.top_k, at % p_.top_k) : -1;
    });
    if (p_.expert_map.data) {
      unrolled<kHeld>([&](int i) {
        ids[i] = ids[i] < p_.mapped_experts ? read_index(p_.expert_map, ids[i]) : -1;
      });
    }
    unrolled<kHeld>([&](int i) { experts_[i] = ids[i] < p_.experts ? ids[i] : p_.experts; });
  }

  // A vote for each bit is faster than `match.any`, which takes a step for each distinct value.
  __device__ __forceinline__ uint32_t lanes_with(int expert) const {
    uint32_t lanes = kAllLanes;
    unrolled<kExpertBits>([&](int bit) {
      const bool is_set = expert >> bit & 1;
      lanes &= __ballot_sync(kAllLanes, is_set) ^ (is_set ? 0 : kAllLanes);
    });
    return lanes;
  }

  __device__ __forceinline__ void write(uint32_t pair, int place, bool is_live) const {
    const int token = pair / p_.top_k, choice = pair % p_.top_k;
    p_.gather.data[place * p_.gather.strides[0]] = is_live ? token : -1;
    p_.places.data[token * p_.places.strides[0] + choice * p_.places.strides[1]] =
        is_live ? place : -1;
  }

  static constexpr int kExpertBits = 11;  // as in routing/cuda.py

  const Sorting& p_;
  int first_, end_, experts_[kHeld];
};

// The sum over the block's earlier threads, and that over all.
__device__ __forceinline__ int2 sum_before(int own) {
  __shared__ int of_warps[kMaxThreads / kWarpSize];
  const int in_warp = running_sum(own);
  if (lane_index() == kWarpSize - 1) of_warps[warp_index()] = in_warp;
  __syncthreads();
  const int other = lane_index() * kWarpSize < blockDim.x ? of_warps[lane_index()] : 0;
  return {__reduce_add_sync(kAllLanes, lane_index() < warp_index() ? other : 0) + in_warp - own,
          __reduce_add_sync(kAllLanes, other)};
}

template <int kHeld, bool kIsCluster>
__global__ void __launch_bounds__(kMaxThreads, 1) sort(const __grid_constant__ Sorting p) {
  extern __shared__ int starts[];
  const int width = p.experts + 1;
  int *const sizes = starts + width, *const table = sizes + width;
  int* const own_row = table + warp_index() * width;
  Run<kHeld> run(p);
  pdl_launch_dependents();
  for (int i = threadIdx.x; i < p.warps * width; i += blockDim.x) table[i] = 0;
  __syncthreads();

  pdl_wait();
  run.count(own_row);
  __syncthreads();
  for (int expert = threadIdx.x; expert < width; expert += blockDim.x) {
    int size = 0;
#pragma unroll 8
    for (int warp = 0; warp < p.warps; ++warp) {
      const int count = table[warp * width + expert];
      table[warp * width + expert] = size, size += count;
    }
    sizes[expert] = size;
  }
  if (kIsCluster) __syncwarp(), cluster_sync();

  for (int window = 0, taken = 0; window < width; window += blockDim.x) {
    const int expert = window + threadIdx.x;
    int size = 0, ahead = 0;
    if (expert < width) {
      unrolled<kIsCluster ? kMaxCluster : 1>([&](int block) {
        if (block == blockIdx.x) ahead = size;
        size += kIsCluster ? *static_cast<int*>(__cluster_map_shared_rank(sizes + expert, block))
                           : sizes[expert];
      });
    }
    const int2 sums = sum_before(size);
    if (expert < width) {
      starts[expert] = taken + sums.x + ahead;
      if (blockIdx.x == 0) p.offsets.data[expert * p.offsets.strides[0]] = taken + sums.x;
    }
    taken += sums.y;
    __syncthreads();
  }
  if (kIsCluster) cluster_arrive_after_init();  // no block may end while another reads its sizes
  run.place(starts, own_row);
  if (kIsCluster) __syncwarp(), cluster_wait();
}

}  // namespace

Kernel<Sorting> sorting_kernel(const Sorting& p, int blocks) {
  const int width = p.experts + 1;
  const int threads = std::clamp(round_up(width, kWarpSize), p.warps * kWarpSize, kMaxThreads);
  const auto alone = p.turns == 1 ? sort<1, false> : sort<4, false>;
  return {blocks == 1 ? alone : sort<4, true>,
          {blocks, threads, int((p.warps + 2) * width * sizeof(int)), blocks}};
}

}  // namespace tilewright::gemm
