// A stable counting sort of pairs by expert, in one cluster. pairs.cuh sorts a few.
//
// Each warp counts a run of pairs in its own row of a table. Sums down the table, over the blocks
// and over the experts turn each count into the place of the warp's first such pair.
#include <algorithm>

#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/gemm/cuda/experts/pairs.cuh"

namespace tilewright::gemm {
namespace {

constexpr int kMaxThreads = 1024, kCluster = 8;
constexpr int kExpertBits = 11;  // routing/cuda.py has the limit

// Each of a block's first `warps` takes `turns` times 32 pairs.
struct Shares {
  int turns, warps;

  constexpr explicit Shares(const Sorting& p)
      : turns(ceil_div(p.pairs, kCluster * kMaxThreads)),
        warps(ceil_div(p.pairs, kCluster * kWarpSize * turns)) {}
};

// The pairs of a warp.
class Run {
  static constexpr int kHeld = 4;  // by each lane at a time

 public:
  __device__ Run(const Sorting& p, Shares shares) : p_(p), turns_(shares.turns) {
    const int start = (blockIdx.x * shares.warps + warp_index()) * turns_ * kWarpSize;
    first_ = start + lane_index();
    end_ = warp_index() < shares.warps ? min(start + turns_ * kWarpSize, p.pairs) : 0;
  }

  // It ends with the first pairs in hand.
  __device__ __forceinline__ void count(int* counts) {
    for (int turn = (turns_ - 1) / kHeld * kHeld; turn >= 0; turn -= kHeld) {
      read(turn);
      unrolled<kHeld>([&](int i) {
        if (pair(turn + i) < end_) atomicAdd(counts + experts_[i], 1);
      });
    }
  }

  // `starts` has the block's first place for each expert, and `earlier` this warp's beyond that.
  __device__ __forceinline__ void place(const int* starts, int* earlier) {
    for (int turn = 0; turn < turns_; turn += kHeld) {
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
        if (is_mine)
          write({p_, uint32_t(pair(turn + i))}, starts[expert] + rank, expert < p_.experts);
      });
    }
  }

 private:
  __device__ int pair(int turn) const { return first_ + turn * kWarpSize; }

  __device__ __forceinline__ void read(int turn) {
    unrolled<kHeld>([&](int i) {
      const Pair at(p_, pair(turn + i));
      experts_[i] = pair(turn + i) < end_ ? read_index(p_.topk_ids, at.token, at.choice) : -1;
    });
    map_to_experts(p_, experts_);
  }

  __device__ __forceinline__ void write(Pair pair, int place, bool is_live) const {
    if (p_.gather.data) p_.gather.data[place * p_.gather.strides[0]] = is_live ? pair.token : -1;
    *pair.place(p_) = is_live ? place : -1;
  }

  __device__ __forceinline__ uint32_t lanes_with(int expert) const {
    uint32_t lanes = kAllLanes;
    unrolled<kExpertBits>([&](int bit) {
      const bool is_set = expert >> bit & 1;
      lanes &= __ballot_sync(kAllLanes, is_set) ^ (is_set ? 0 : kAllLanes);
    });
    return lanes;
  }

  const Sorting& p_;
  const int turns_;
  int first_, end_;
  uint64_t experts_[kHeld];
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

__global__ void __launch_bounds__(kMaxThreads, 1) sort_many(const __grid_constant__ Sorting p) {
  extern __shared__ int starts[];
  const int width = p.experts + 1;
  int *const sizes = starts + width, *const table = sizes + width;
  int* const own_row = table + warp_index() * width;
  const Shares shares(p);
  Run run(p, shares);
  pdl_launch_dependents();
  for (int i = threadIdx.x; i < shares.warps * width; i += blockDim.x) table[i] = 0;
  __syncthreads();

  pdl_wait();
  run.count(own_row);
  __syncthreads();
  for (int expert = threadIdx.x; expert < width; expert += blockDim.x) {
    int size = 0;
#pragma unroll 8
    for (int warp = 0; warp < shares.warps; ++warp) {
      const int count = table[warp * width + expert];
      table[warp * width + expert] = size, size += count;
    }
    sizes[expert] = size;
  }
  __syncwarp(), cluster_sync();

  for (int window = 0, taken = 0; window < width; window += blockDim.x) {
    const int expert = window + threadIdx.x;
    int size = 0, ahead = 0;
    if (expert < width) {
      unrolled<kCluster>([&](int block) {
        if (block == blockIdx.x) ahead = size;
        size += *static_cast<int*>(__cluster_map_shared_rank(sizes + expert, block));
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
  cluster_arrive_after_init();  // no block may end while another reads its sizes
  run.place(starts, own_row);
  __syncwarp(), cluster_wait();
}

__global__ void __launch_bounds__(kFewPairs) sort_few(const __grid_constant__ Sorting p) {
  pdl_launch_dependents();
  wait_and_sort_few(p);
}

}  // namespace

Kernel<Sorting> sorting_kernel(const Sorting& p) {
  if (p.pairs <= kFewPairs) return {sort_few, {count_sorting_blocks(p), kFewPairs}};
  const int width = p.experts + 1, warps = Shares(p).warps;
  const int threads = std::clamp(round_up(width, kWarpSize), warps * kWarpSize, kMaxThreads);
  return {sort_many, {kCluster, threads, int((warps + 2) * width * sizeof(int)), kCluster}};
}

}  // namespace tilewright::gemm
