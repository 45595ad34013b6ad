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

constexpr int kSelectThreads = 512;

// A cluster lies along y.
__device__ __forceinline__ int cluster_rank() { return blockIdx.y; }

// Of keys: in the whole row, and in the blocks before this one.
struct Count {
  int all, earlier;
};

// The radix keys from `floor` up to `floor + 2^bits`, among which is the last to be chosen.
struct alignas(8) Bin {
  RadixKey floor;
  int bits;
  Count above, within;

  // Whether the keys within are all chosen, or all equal.
  __device__ bool settles(int wanted) const {
    return bits == 0 || above.all + within.all <= wanted;
  }
};

template <int kBlocks>
class Cut {
  static constexpr int kDigitBits = 12, kBins = 1 << kDigitBits, kFan = 2 * kWarpSize;

  struct Histogram {
    alignas(16) int bins[kBins + 4];  // past the last go keys outside, which spares a branch
  };

 public:
  struct Memory {
    Histogram histograms[2];  // one is cleared while the other is read
    alignas(8) int groups[kFan];
    uint2 received[2][kBlocks][kWarpSize];  // of groups, and of bins
    Mbarrier arrivals[2];
    Bin bin;
  };

  // A barrier of the block must follow, and `cluster_wait` if there is a cluster.
  __device__ explicit Cut(Memory& memory) : memory_(memory) {
    clear(histogram());
    if constexpr (kBlocks > 1) {
      if (threadIdx.x == 0) memory.arrivals[0].init(1), memory.arrivals[1].init(1);
      cluster_arrive_after_init();
    }
  }

  __device__ const Bin& bin() const { return memory_.bin; }
  __device__ void restart() { floor_ = 0, bits_ = 32; }

  __device__ void count(RadixKey radix_key) const {
    const uint32_t beyond = bits_ == 32 ? ~0u : 1u << bits_;
    atomicAdd(histogram().bins + (min(radix_key - floor_, beyond) >> bits_left()), 1);
  }

  // Ends a round, for the whole cluster. At least `wanted` keys must lie within and above the bin.
  __device__ Bin narrow(int wanted) {
    const int* const bins = histogram().bins;
    const bool is_leader = uniform(warp_index()) == 0;
    __syncthreads();
    add_groups(bins);
    __syncthreads();
    ++round_;
    if (is_leader) {
      Bin bin = {floor_, bits_left(), bits_ == 32 ? Count{} : memory_.bin.above};
      const int first = kFan * pick(memory_.groups, 0, wanted, bin);
      bin.floor += (first + pick(bins + first, 1, wanted, bin)) << bin.bits;
      // Only `kNoKey` is that low: the row has too few keys, and they are all above.
      if (bin.floor == kNoKey) bin = {1u << bin.bits, 0, bin.above, {0, 0}};
      __syncwarp();
      if (lane_index() == 0) memory_.bin = bin;
    } else {
      clear(histogram(), kWarpSize);
    }
    __syncthreads();
    floor_ = bin().floor, bits_ = bin().bits;
    return bin();
  }

 private:
  __device__ Histogram& histogram() const { return memory_.histograms[round_ % 2]; }
  __device__ int bits_left() const { return max(bits_ - kDigitBits, 0); }

  // For the threads from `first` on.
  __device__ static void clear(Histogram& histogram, int first = 0) {
    unrolled<3>([&](int i) {
      const uint32_t vector = i * (kSelectThreads - first) + threadIdx.x - first;
      if (vector < kBins / 4) reinterpret_cast<int4*>(histogram.bins)[vector] = {};
    });
  }

  // Eight lanes to a group. The last round has fewer bins.
  __device__ void add_groups(const int* bins) const {
    static_assert(kSelectThreads == 8 * kFan);
    const int4* const own =
        reinterpret_cast<const int4*>(bins) + threadIdx.x / 8 * 16 + threadIdx.x % 8;
    const int4 low = own[0], high = own[8];
    int sum = low.x + low.y + low.z + low.w + high.x + high.y + high.z + high.w;
    if (8 * threadIdx.x >> (bits_ - bits_left())) sum = 0;
    unrolled<3>([&](int i) { sum += __shfl_xor_sync(kAllLanes, sum, 1 << i); });
    if (threadIdx.x % 8 == 0) memory_.groups[threadIdx.x / 8] = sum;
  }

  // Turns a lane's pair of counts into their sums over all blocks, and returns those over the
  // earlier ones. No block can be two exchanges ahead, or end while anything is on its way to it.
  __device__ uint2 exchange(uint2& pair, int level) const {
    Mbarrier& arrivals = memory_.arrivals[level];
    auto& received = memory_.received[level];
    unrolled<kBlocks>([&](int i) {
      st_async(cluster_rank() ^ i, &received[cluster_rank()][lane_index()], pair, arrivals);
    });
    if (lane_index() == 0) arrivals.arrive_and_expect_tx(sizeof(received));
    arrivals.wait_for_peers(round_ - 1);
    uint2 earlier = pair = {};
    unrolled<kBlocks>([&](int block) {
      const uint2 theirs = received[block][lane_index()];
      const uint32_t is_earlier = unhoisted(uint32_t(block - cluster_rank()) >> 31);  // as a factor
      pair = {pair.x + theirs.x, pair.y + theirs.y};
      earlier = {earlier.x + is_earlier * theirs.x, earlier.y + is_earlier * theirs.y};
    });
    return earlier;
  }

  // For a warp: which of 64 counts, added over the blocks, has the last key to be chosen. Updates
  // the bin's counts to match. Lane 0 has the highest two.
  __device__ int pick(const int* counts, int level, int wanted, Bin& bin) const {
    uint2 all = reinterpret_cast<const uint2*>(counts)[kWarpSize - 1 - lane_index()], earlier = {};
    if constexpr (kBlocks > 1) earlier = exchange(all, level);
    const int short_by = wanted - bin.above.all - running_sum(all.x + all.y);
    const bool passes_x = short_by > 0, passes_y = short_by + int(all.x) > 0;
    const int lane = __popc(__ballot_sync(kAllLanes, passes_x));
    const auto add = [&](uint2 pair, int Count::* which) {
      const int passed = (passes_x ? pair.x : 0) + (passes_y ? pair.y : 0);
      bin.above.*which += __reduce_add_sync(kAllLanes, passed);
      if (level) bin.within.*which = __shfl_sync(kAllLanes, passes_y ? pair.x : pair.y, lane);
    };
    add(all, &Count::all);
    if constexpr (kBlocks > 1) add(earlier, &Count::earlier);
    return kFan - 1 - lane - __popc(__ballot_sync(kAllLanes, passes_y));
  }

  Memory& memory_;
  RadixKey floor_ = 0;
  int bits_ = 32;
  uint32_t round_ = 0;
};

}  // namespace tilewright::indexer::topk
