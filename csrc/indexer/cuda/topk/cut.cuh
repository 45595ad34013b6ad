// Finds where to cut a row of radix keys, 12 bits at a time, over the blocks of a cluster.
//
// Each block counts its own keys in its own histogram, and then adds up everyone's: first the totals
// of 64 groups of bins, then the 64 bins of one group. So a round takes one barrier of the cluster,
// and also tells each block how many chosen keys lie in the blocks before it.
#pragma once

#include "csrc/common/cuda/ptx/ld_st.cuh"
#include "csrc/common/cuda/warp.cuh"
#include "csrc/indexer/cuda/topk/params.h"

namespace tilewright::indexer::topk {

constexpr int kSelectThreads = 512;

// Of keys: in the whole row, and in the blocks before this one.
struct Count {
  int all, earlier;
};

// The radix keys from `floor` up to `floor + 2^bits`, among which is the last to be chosen.
struct Bin {
  RadixKey floor;
  int bits;
  Count above, within;
  int own;  // of those within
};

class Cut {
  static constexpr int kDigitBits = 12, kBins = 1 << kDigitBits, kFan = 2 * kWarpSize;
  static constexpr int kRounds = ceil_div(32, kDigitBits);

  struct Histogram {
    alignas(16) int bins[kBins];
    int groups[kFan];
  };

  // Of 64 counts, over the cluster's blocks.
  struct Sums {
    alignas(16) int all[kFan], earlier[kFan];
  };

 public:
  struct Memory {
    Histogram histograms[2];  // others may still read one while this block fills the next
    Sums sums[2 * kRounds];
  };

  __device__ Cut(Memory& memory, int blocks, int rank)
      : memory_(memory), blocks_(blocks), rank_(rank) {}

  // Starts afresh. A barrier must follow.
  __device__ void clear() {
    for (Histogram& histogram : memory_.histograms) clear(histogram.bins);
    clear(memory_.sums);
    bin_ = {0, 32}, round_ = 0;
  }

  __device__ const Bin& bin() const { return bin_; }

  // In the first round, where every key is within.
  __device__ void count_any(RadixKey radix_key) const {
    atomicAdd(memory_.histograms[0].bins + (radix_key >> (32 - kDigitBits)), 1);
  }

  // In the others. Keys outside the bin go to a spare counter, which is cheaper than a branch.
  __device__ void count(RadixKey radix_key) const {
    const uint32_t digit = (radix_key - bin_.floor) >> bits_left();
    const bool is_within = digit < 1u << (bin_.bits - bits_left());
    atomicAdd(is_within ? histogram().bins + digit : histogram().groups, 1);
  }

  // Ends a round, for the whole cluster. At least `wanted` keys must lie within and above the bin.
  // Returns whether those within the narrower one are all chosen, or all equal.
  __device__ bool narrow(int wanted) {
    Histogram& counts = histogram();
    __syncthreads();
    add_groups(counts);
    sync_blocks();
    const int first = kFan * pick(counts.groups, memory_.sums[2 * round_], wanted);
    const int digit = first + pick(counts.bins + first, memory_.sums[2 * round_ + 1], wanted);
    bin_.bits = bits_left(), bin_.floor += digit << bin_.bits, bin_.own = counts.bins[digit];
    // Only `kNoKey` is that low: the row has too few keys, and they are all above.
    if (bin_.floor == kNoKey) bin_ = {1u << bin_.bits, 0, bin_.above};
    if (bin_.bits == 0 || bin_.above.all + bin_.within.all <= wanted) return true;
    if (++round_ == 2) clear(histogram().bins), __syncthreads();
    return false;
  }

  // Also needed before a block ends, since others read its memory.
  __device__ void sync_blocks() const { blocks_ > 1 ? cluster_sync() : __syncthreads(); }

 private:
  __device__ Histogram& histogram() const { return memory_.histograms[round_ % 2]; }
  __device__ int bits_left() const { return max(bin_.bits - kDigitBits, 0); }

  template <class Counts>
  __device__ static void clear(Counts& counts) {
    constexpr int kVectors = sizeof(counts) / sizeof(int4);
    unrolled<ceil_div(kVectors, kSelectThreads)>([&](int i) {
      const int vector = i * kSelectThreads + threadIdx.x;
      if (vector < kVectors) reinterpret_cast<int4*>(&counts)[vector] = {};
    });
  }

  // Eight lanes to a group.
  __device__ static void add_groups(Histogram& histogram) {
    static_assert(kSelectThreads == 8 * kFan);
    const int group = threadIdx.x / 8;
    const int4* const bins = reinterpret_cast<int4*>(histogram.bins + group * kFan);
    const int4 low = bins[threadIdx.x % 8], high = bins[threadIdx.x % 8 + 8];
    int sum = low.x + low.y + low.z + low.w + high.x + high.y + high.z + high.w;
    unrolled<3>([&](int i) { sum += __shfl_xor_sync(kAllLanes, sum, 1 << i); });
    if (threadIdx.x % 8 == 0) histogram.groups[group] = sum;
  }

  // Each warp brings the counts of one block.
  __device__ void add_blocks(const int* counts, Sums& sums) const {
    if (const int block = warp_index(); block < blocks_) {
      const auto* const theirs = static_cast<int*>(__cluster_map_shared_rank(counts, block));
      const int pair[] = {theirs[lane_index()], theirs[kWarpSize + lane_index()]};
      unrolled<2>([&](int i) {
        atomicAdd(sums.all + i * kWarpSize + lane_index(), pair[i]);
        if (block < rank_) atomicAdd(sums.earlier + i * kWarpSize + lane_index(), pair[i]);
      });
    }
    __syncthreads();
  }

  // Which of 64 counts, added over the blocks, has the last key to be chosen. Updates the bin's
  // counts to match. Every warp works that out for itself, with the highest counts in its lane 0.
  __device__ int pick(const int* counts, Sums& sums, int wanted) {
    if (blocks_ > 1) add_blocks(counts, sums), counts = sums.all;
    const auto own_pair = [](const int* values) {
      return reinterpret_cast<const int2*>(values)[kWarpSize - 1 - lane_index()];
    };
    const int2 all = own_pair(counts), earlier = own_pair(sums.earlier);
    const int short_by = wanted - bin_.above.all - running_sum(all.x + all.y);
    const bool passes_x = short_by > 0, passes_y = short_by + all.x > 0;
    const auto passed = [&](int2 pair) {
      return __reduce_add_sync(kAllLanes, (passes_x ? pair.x : 0) + (passes_y ? pair.y : 0));
    };
    const int picked = kFan - 1 - passed({1, 1});
    bin_.above = {bin_.above.all + passed(all), bin_.above.earlier + passed(earlier)};
    bin_.within = {counts[picked], sums.earlier[picked]};
    return picked;
  }

  Memory& memory_;
  const int blocks_, rank_;
  Bin bin_;
  int round_;
};

}  // namespace tilewright::indexer::topk
