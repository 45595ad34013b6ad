// Finds where to cut a row of radix keys, 12 bits at a time, over the blocks of a cluster.
//
// Each block counts its own keys in its own histogram. One warp of each then sends counts to all
// the others, and adds up theirs: first the totals of 64 groups of bins, then the 64 bins of one
// group. That also tells each block how many chosen keys lie in the blocks before it.
#pragma once

#include "csrc/common/cuda/ptx/ld_st.cuh"
#include "csrc/common/cuda/warp.cuh"
#include "csrc/indexer/cuda/topk/params.h"

namespace tilewright::indexer::topk {

constexpr int kSelectThreads = 512, kMaxCluster = 16;

// A cluster lies along y.
__device__ __forceinline__ int cluster_blocks() { return gridDim.y; }
__device__ __forceinline__ int cluster_rank() { return blockIdx.y; }

// Of keys: in the whole row, and in the blocks before this one.
struct Count {
  int all, earlier;
};

// The radix keys from `floor` up to `floor + 2^bits`, among which is the last to be chosen.
struct alignas(16) Bin {
  RadixKey floor;
  int bits;
  Count above, within;
};

class Cut {
  static constexpr int kDigitBits = 12, kBins = 1 << kDigitBits, kFan = 2 * kWarpSize;

  struct Histogram {
    alignas(16) int bins[kBins + 1];  // the last is for keys outside, which spares a branch
  };

 public:
  // Whatever comes in twos is used in turn.
  struct Memory {
    Histogram histograms[2];
    alignas(8) int groups[kFan];
    uint2 received[2][kMaxCluster][kWarpSize];
    Mbarrier arrivals[2];
    Bin bin;
  };

  // A barrier of the block must follow, and `cluster_wait` if there is a cluster.
  __device__ explicit Cut(Memory& memory) : memory_(memory) {
    clear(histogram()), restart();
    if (cluster_blocks() == 1) return;
    if (threadIdx.x < 2) memory.arrivals[threadIdx.x].init(1);
    cluster_arrive_after_init();
  }

  __device__ const Bin& bin() const { return memory_.bin; }

  // A barrier must follow.
  __device__ void restart() const {
    if (threadIdx.x == 0) memory_.bin = {0, 32};
  }

  // Whether the keys within are all chosen, or all equal.
  __device__ bool is_found(int wanted) const {
    return bin().bits == 0 || bin().above.all + bin().within.all <= wanted;
  }

  // A function that counts a key in this round.
  __device__ auto counter() const {
    const uint32_t beyond = bin().bits == 32 ? ~0u : 1u << bin().bits;
    return [beyond, floor = bin().floor, bits = bits_left(),
            bins = histogram().bins](RadixKey radix_key) {
      atomicAdd(bins + (min(radix_key - floor, beyond) >> bits), 1);
    };
  }

  // Ends a round, for the whole cluster. At least `wanted` keys must lie within and above the bin.
  __device__ void narrow(int wanted) {
    const int* const bins = histogram().bins;
    __syncthreads();
    add_groups(bins);
    __syncthreads();
    ++round_;
    if (uniform(warp_index()) == 0) {
      Bin bin = memory_.bin;
      int digit = 0;
#pragma unroll 1
      for (int level = 0; level < 2; ++level)
        digit =
            digit * kFan + pick(level ? bins + digit * kFan : memory_.groups, level, wanted, bin);
      bin.bits = bits_left(), bin.floor += digit << bin.bits;
      // Only `kNoKey` is that low: the row has too few keys, and they are all above.
      if (bin.floor == kNoKey) bin = {1u << bin.bits, 0, bin.above};
      __syncwarp();
      if (lane_index() == 0) memory_.bin = bin;
    }
    clear(histogram());
    __syncthreads();
  }

 private:
  __device__ Histogram& histogram() const { return memory_.histograms[round_ % 2]; }
  __device__ int bits_left() const { return max(bin().bits - kDigitBits, 0); }

  __device__ static void clear(Histogram& histogram) {
    unrolled<kBins / 4 / kSelectThreads>([&](int i) {
      reinterpret_cast<int4*>(histogram.bins)[i * kSelectThreads + threadIdx.x] = {};
    });
  }

  // Eight lanes to a group.
  __device__ void add_groups(const int* bins) const {
    static_assert(kSelectThreads == 8 * kFan);
    const int4* const own =
        reinterpret_cast<const int4*>(bins) + threadIdx.x / 8 * 16 + threadIdx.x % 8;
    const int4 low = own[0], high = own[8];
    int sum = low.x + low.y + low.z + low.w + high.x + high.y + high.z + high.w;
    unrolled<3>([&](int i) { sum += __shfl_xor_sync(kAllLanes, sum, 1 << i); });
    const bool is_outside =
        8 * threadIdx.x >> (bin().bits - bits_left());  // in the short last round
    if (threadIdx.x % 8 == 0) memory_.groups[threadIdx.x / 8] = is_outside ? 0 : sum;
  }

  // Turns a lane's pair of counts into their sums over all blocks, and returns those over the
  // earlier ones. No block can be two exchanges ahead, or end while anything is on its way to it.
  __device__ uint2 exchange(uint2& pair, int level) const {
    Mbarrier& arrivals = memory_.arrivals[level];
    auto& received = memory_.received[level];
    if (lane_index() == 0) arrivals.arrive_and_expect_tx(cluster_blocks() * sizeof(received[0]));
#pragma unroll 1
    for (int first = 0; first < cluster_blocks(); first += 2) {
      unrolled<2>([&](int i) {
        st_async(cluster_rank() ^ (first + i), &received[cluster_rank()][lane_index()], pair,
                 arrivals);
      });
    }
    arrivals.wait_for_peers(round_ - 1);
    uint2 earlier = pair = {};
#pragma unroll 2
    for (int first = 0; first < cluster_blocks(); first += 2) {
      unrolled<2>([&](int i) {
        if (first + i == cluster_rank()) earlier = pair;
        const uint2 theirs = received[first + i][lane_index()];
        pair.x += theirs.x, pair.y += theirs.y;
      });
    }
    return earlier;
  }

  // For a warp: which of 64 counts, added over the blocks, has the last key to be chosen. Updates
  // the bin's counts to match. Lane 0 has the highest two.
  __device__ int pick(const int* counts, int level, int wanted, Bin& bin) const {
    uint2 all = reinterpret_cast<const uint2*>(counts)[kWarpSize - 1 - lane_index()], earlier = {};
    if (cluster_blocks() > 1) earlier = exchange(all, level);
    const int short_by = wanted - bin.above.all - running_sum(all.x + all.y);
    const bool passes_x = short_by > 0, passes_y = short_by + int(all.x) > 0;
    const int lane = __popc(__ballot_sync(kAllLanes, passes_x));
    const auto passed = [&](uint2 pair) -> int {
      return __reduce_add_sync(kAllLanes, (passes_x ? pair.x : 0) + (passes_y ? pair.y : 0));
    };
    const auto picked = [&](uint2 pair) -> int {
      return __shfl_sync(kAllLanes, passes_y ? pair.x : pair.y, lane);
    };
    bin.above = {bin.above.all + passed(all), bin.above.earlier + passed(earlier)};
    bin.within = {picked(all), picked(earlier)};
    return kFan - 1 - lane - __popc(__ballot_sync(kAllLanes, passes_y));
  }

  Memory& memory_;
  uint32_t round_ = 0;
};

}  // namespace tilewright::indexer::topk
