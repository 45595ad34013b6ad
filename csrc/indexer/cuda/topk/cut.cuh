// Finds where to cut a row of radix keys, 12 bits at a time, over the blocks of a cluster.
//
// Each block counts its own keys in its own histogram. One warp of each then reads everyone's: first
// the totals of 64 groups of bins, then the 64 bins of one group. So a round takes one barrier of
// the cluster, and also tells each block how many chosen keys lie in the blocks before it.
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

  struct Histogram {
    alignas(16) int bins[kBins];
    int groups[kFan];
  };

 public:
  struct Memory {
    Histogram histograms[2];  // others may still read one while this block fills the next
    Bin narrower;
  };

  // A barrier must follow.
  __device__ Cut(Memory& memory, int blocks, int rank)
      : memory_(memory), blocks_(blocks), rank_(rank) {
    for (Histogram& histogram : memory.histograms) clear(histogram);
  }

  __device__ const Bin& bin() const { return bin_; }

  // Whether the keys within are all chosen, or all equal.
  __device__ bool is_found(int wanted) const {
    return bin_.bits == 0 || bin_.above.all + bin_.within.all <= wanted;
  }

  // In the first round, where every key is within.
  __device__ void count_any(RadixKey radix_key) const {
    atomicAdd(memory_.histograms[0].bins + (radix_key >> (32 - kDigitBits)), 1);
  }

  __device__ void count(RadixKey radix_key) const {
    const RadixKey height = radix_key - bin_.floor;
    if (height < 1u << bin_.bits) atomicAdd(histogram().bins + (height >> bits_left()), 1);
  }

  // Ends a round, for the whole cluster. At least `wanted` keys lie within and above the bin.
  __device__ void narrow(int wanted) {
    Histogram& counts = histogram();
    __syncthreads();
    add_groups(counts);
    sync_blocks();
    if (warp_index() == 0) {
      Bin bin = bin_;
      const int group = pick(counts.groups, wanted, bin);
      const RadixKey digit = group * kFan + pick(counts.bins + group * kFan, wanted, bin);
      bin.bits = bits_left(), bin.floor += digit << bin.bits, bin.own = counts.bins[digit];
      // Only `kNoKey` is that low: the row has too few keys, and they are all above.
      if (bin.floor == kNoKey) bin = {1u << bin.bits, 0, bin.above};
      if (lane_index() == 0) memory_.narrower = bin;
    }
    if (bin_.bits == 32 - kDigitBits) clear(memory_.histograms[0]);
    __syncthreads();
    bin_ = memory_.narrower;
  }

  // Also needed before a block ends, since others read its memory.
  __device__ void sync_blocks() const { blocks_ > 1 ? cluster_sync() : __syncthreads(); }

 private:
  __device__ Histogram& histogram() const {
    return memory_.histograms[bin_.bits == 32 - kDigitBits];
  }
  __device__ int bits_left() const { return max(bin_.bits - kDigitBits, 0); }

  __device__ static void clear(Histogram& histogram) {
    unrolled<kBins / 4 / kSelectThreads>([&](int i) {
      reinterpret_cast<int4*>(histogram.bins)[i * kSelectThreads + threadIdx.x] = {};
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

  // For a warp: which of 64 counts, added over the blocks, has the last key to be chosen. Updates
  // the counts of `bin` to match.
  __device__ int pick(const int* counts, int wanted, Bin& bin) const {
    const int2* const own = reinterpret_cast<const int2*>(counts) + kWarpSize - 1 - lane_index();
    Count higher = {}, lower = {};
    const auto add = [&](int block, int2 pair) {
      higher.all += pair.y, lower.all += pair.x;
      if (block < rank_) higher.earlier += pair.y, lower.earlier += pair.x;
    };
    if (blocks_ == 1) {
      add(0, *own);
    } else {
#pragma unroll 1
      for (int first = 0; first < blocks_; first += 8) {
        int2 pairs[8] = {};
        unrolled<8>([&](int i) {
          if (first + i < blocks_)
            pairs[i] = *static_cast<const int2*>(__cluster_map_shared_rank(own, first + i));
        });
        unrolled<8>([&](int i) { add(first + i, pairs[i]); });
      }
    }
    const int with_both = bin.above.all + running_sum(higher.all + lower.all);
    const int with_higher = with_both - lower.all, with_none = with_higher - higher.all;
    const auto total = [&](bool of_higher, bool of_lower) {
      const auto sum = [&](int high, int low) {
        return __reduce_add_sync(kAllLanes, (of_higher ? high : 0) + (of_lower ? low : 0));
      };
      return Count{sum(higher.all, lower.all), sum(higher.earlier, lower.earlier)};
    };
    const bool passes_higher = with_higher < wanted, passes_lower = with_both < wanted;
    const Count passed = total(passes_higher, passes_lower);
    bin.above = {bin.above.all + passed.all, bin.above.earlier + passed.earlier};
    bin.within = total(with_none < wanted && !passes_higher, passes_higher && !passes_lower);
    return kFan - 1 - __reduce_add_sync(kAllLanes, passes_higher + passes_lower);
  }

  Memory& memory_;
  const int blocks_, rank_;
  Bin bin_ = {0, 32};
};

}  // namespace tilewright::indexer::topk
