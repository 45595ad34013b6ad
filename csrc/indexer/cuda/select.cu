// The top-k's second kernel: the exact selection, by one block for each row of radix keys.
//
// A histogram of the radix keys' next 11 or 12 bits narrows down the bin that holds the last key to
// be chosen. As soon as the keys in and above that bin fit in shared memory, which nearly always is
// after one pass, a second pass lists them there, and the narrowing goes on in the list. A last
// pass writes the chosen keys. They stay in the order of their positions, so nothing is sorted.
#include <optional>

#include "csrc/common/cuda/ptx/mma.cuh"
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/indexer/cuda/topk/params.h"

namespace tilewright::indexer {
namespace topk {

constexpr int kMaxThreads = kWarpSize * kWarpSize;
constexpr int kShortlist = 8192;
constexpr int kVectors = 4;  // of four radix keys, that a thread takes at once
constexpr int kWarpKeys = kWarpSize * 4 * kVectors;

// The keys that a block takes at once.
__device__ __forceinline__ int round_keys() { return blockDim.x * 4 * kVectors; }

// The radix keys from `floor` up to `floor + 2^bits`, and how many keys lie within and above them.
struct Bin {
  RadixKey floor;
  int bits, within, above;
};

struct SelectMemory {
  int4 counts[kMaxThreads];  // four bins for each thread
  alignas(16) RadixKey listed_radix_keys[kShortlist];
  int listed_positions[kShortlist];
  int warp_totals[2][kWarpSize];
  Bin narrower;
};

// The row or the list. Whole vectors of it can be read.
struct Keys {
  const RadixKey* radix_keys;
  int length;

  // Whether this warp has any keys in the round that starts at `first`.
  __device__ bool reach_warp(int first) const { return first + warp_index() * kWarpKeys < length; }
};

// A thread's radix keys in a round. Vector j of a warp's lanes is its j-th run of 128 keys.
struct Share {
  RadixKey radix_keys[kVectors][4];

  __device__ Share(Keys keys, int first) {
#pragma unroll
    for (int j = 0; j < kVectors; ++j) {
      const int index = index_of(first, j);
      uint4 four = {};
      if (index < keys.length) four = *reinterpret_cast<const uint4*>(keys.radix_keys + index);
      radix_keys[j][0] = four.x, radix_keys[j][1] = four.y, radix_keys[j][2] = four.z,
      radix_keys[j][3] = four.w;
    }
  }

  // Whatever lies past the end counts as no key.
  __device__ void trim(Keys keys, int first) {
#pragma unroll
    for (int i = 0; i < 4 * kVectors; ++i) {
      if (index_of(first, i / 4) + i % 4 >= keys.length) radix_keys[i / 4][i % 4] = kNoKey;
    }
  }

  // A bit for each of 16 neighbouring keys, the thread's own in the order of the threads.
  template <class Test>
  __device__ uint32_t marks(Test test) const {
    uint32_t strided = 0, marks = 0;
#pragma unroll
    for (int i = 0; i < 4 * kVectors; ++i) {
      if (test(radix_keys[i / 4][i % 4])) strided |= 1 << i;
    }
#pragma unroll
    for (int j = 0; j < kVectors; ++j) {
      const uint32_t theirs = __shfl_sync(kAllLanes, strided, lane_index() % 8 * 4 + j);
      marks |= (theirs >> lane_index() / 8 * 4 & 0xf) << 4 * j;
    }
    return marks;
  }

  __device__ static int index_of(int first, int vector) {
    return first + warp_index() * kWarpKeys + (vector * kWarpSize + lane_index()) * 4;
  }
};

// Calls `visit` with each of the thread's shares and its first index, while the next is being read.
template <class Visit>
__device__ __forceinline__ void for_each_share(Keys keys, Visit visit) {
  Share next(keys, 0);
#pragma unroll 1
  for (int first = 0; first < keys.length; first += round_keys()) {
    Share share = next;
    if (keys.reach_warp(first + round_keys())) next = Share(keys, first + round_keys());
    if (keys.reach_warp(first) && !keys.reach_warp(first + kWarpKeys)) share.trim(keys, first);
    visit(share, first);
  }
}

class Selection {
 public:
  __device__ Selection(SelectMemory& memory, int wanted) : memory_(memory), wanted_(wanted) {
    own_counts() = {};
    __syncthreads();
  }

  // Calls `write` with the place and the position of each chosen key, and returns their count.
  template <class Write>
  __device__ int run(Keys keys, Write write) {
    Bin bin = {0, 32, keys.length, 0};
    bool is_listed = false;
#pragma unroll 1
    while (bin.bits > 0 && bin.above + bin.within > wanted_) {
      if (!is_listed && bin.above + bin.within <= kShortlist) {
        keys = list(keys, bin);
        is_listed = true;
        if (keys.length <= wanted_) break;  // the rest were no keys
      }
      bin = narrow(keys, bin);
    }
    const int ties = bin.bits == 0 ? wanted_ - bin.above : keys.length;
    return filter(keys, bin.floor, ties, [&](int place, int index) {
      write(place, is_listed ? memory_.listed_positions[index] : index);
    });
  }

 private:
  struct Sums {
    int before, total;
  };

  // Over the block's threads.
  __device__ Sums scan(int value) {
    int* const totals = memory_.warp_totals[scans_++ % 2];
    const int through = running_sum(value);
    if (lane_index() == kWarpSize - 1) totals[warp_index()] = through;
    __syncthreads();
    const int total = lane_index() < blockDim.x / kWarpSize ? totals[lane_index()] : 0;
    return {through - value + __reduce_add_sync(kAllLanes, lane_index() < warp_index() ? total : 0),
            __reduce_add_sync(kAllLanes, total)};
  }

  // The first thread has the highest bins.
  __device__ static int own_place() { return blockDim.x - 1 - threadIdx.x; }
  __device__ int4& own_counts() const { return memory_.counts[own_place()]; }

  // Counts each key for which `digit_of` gives a digit.
  template <class Digit>
  __device__ void count(Keys keys, Digit digit_of) const {
    for_each_share(keys, [&](const Share& share, int first) {
      if (!keys.reach_warp(first)) return;
#pragma unroll
      for (int i = 0; i < 4 * kVectors; ++i) {
        if (const std::optional<uint32_t> digit = digit_of(share.radix_keys[i / 4][i % 4]))
          atomicAdd(&memory_.counts->x + *digit, 1);
      }
    });
    __syncthreads();
  }

  __device__ Bin narrow(Keys keys, Bin bin) {
    const int bits = max(bin.bits - (31 - __clz(4 * blockDim.x)), 0);
    if (bin.bits == 32) {  // the longest pass, in half the instructions
      count(keys, [&](RadixKey radix_key) { return radix_key >> bits; });
    } else {
      count(keys, [&](RadixKey radix_key) {
        const RadixKey height = radix_key - bin.floor;
        return height < 1u << bin.bits ? std::optional(height >> bits) : std::nullopt;
      });
    }
    const int4 own = own_counts();
    own_counts() = {};
    const int counts[] = {own.x, own.y, own.z, own.w};
    int above = bin.above + scan(own.x + own.y + own.z + own.w).before;
#pragma unroll
    for (int i = 3; i >= 0; above += counts[i--]) {
      const RadixKey digit = 4 * own_place() + i;
      if (above < wanted_ && wanted_ <= above + counts[i])
        memory_.narrower = {bin.floor + (digit << bits), bits, counts[i], above};
    }
    __syncthreads();
    return memory_.narrower;
  }

  __device__ Keys list(Keys keys, Bin bin) {
    const int length = filter(keys, bin.floor, keys.length, [&](int place, int index) {
      memory_.listed_positions[place] = index;
      memory_.listed_radix_keys[place] = keys.radix_keys[index];
    });
    __syncthreads();
    return {memory_.listed_radix_keys, length};
  }

  // Calls `take` with a place and the index of each key above `floor`, and of the first `ties` at
  // it. Returns how many those are.
  template <class Take>
  __device__ int filter(Keys keys, RadixKey floor, int ties, Take take) {
    const RadixKey least = max(floor, kNoKey + 1);
    const bool limits_ties = ties < keys.length && floor != kNoKey;
    int taken = 0;
    for_each_share(keys, [&](const Share& share, int first) {
      const auto mark = [&](auto test) { return keys.reach_warp(first) ? share.marks(test) : 0; };
      uint32_t marks = mark([&](RadixKey radix_key) { return radix_key >= least; });
      if (limits_ties) {
        uint32_t tied = mark([&](RadixKey radix_key) { return radix_key == least; });
        const Sums sums = scan(__popc(tied));
        for (int left = ties - sums.before; tied && left > 0; --left) tied &= tied - 1;
        marks &= ~tied;
        ties -= sums.total;
      }
      const Sums sums = scan(__popc(marks));
      for (int place = taken + sums.before; marks; marks &= marks - 1)
        take(place++, first + 4 * kVectors * threadIdx.x + __ffs(marks) - 1);
      taken += sums.total;
    });
    return taken;
  }

  SelectMemory& memory_;
  const int wanted_;
  uint32_t scans_ = 0;
};

__global__ void __launch_bounds__(kMaxThreads) select(const __grid_constant__ TopKParams p) {
  extern __shared__ SelectMemory select_memory[];
  pdl_launch_dependents();
  Selection selection(*select_memory, p.top_k);
  int* const result = p.indices.data + (int64_t{p.first_token} + blockIdx.x) * p.indices.strides[0];
  const auto write = [&](int place, int position) {
    result[place * p.indices.strides[1]] = position;
  };
  pdl_wait();
  const Keys row = {p.radix_keys + int64_t{p.plan.pitch} * blockIdx.x,
                    __ldcg(p.visible + blockIdx.x)};
  for (int place = selection.run(row, write) + threadIdx.x; place < p.top_k; place += blockDim.x)
    write(place, -1);
}

}  // namespace topk

Kernel<TopKParams> select_kernel(const TopKParams& p) {
  return {topk::select, {p.rows, p.plan.select_threads, sizeof(topk::SelectMemory)}};
}

}  // namespace tilewright::indexer
