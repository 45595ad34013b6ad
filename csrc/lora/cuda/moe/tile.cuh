// A block's piece of work.
#pragma once

#include "csrc/lora/cuda/moe/config.cuh"

namespace tilewright::lora::moe {

// `base` plus `count` times `bytes`. As one instruction, which the compiler cannot take apart: it
// would work out every address from the start in each step.
template <class T>
__device__ __forceinline__ T* advanced(T* base, int count, int bytes) {
  asm volatile("mad.wide.s32 %0, %1, %2, %0;" : "+l"(base) : "r"(count), "r"(bytes));
  return base;
}

// Some slices of one expert of one adapter. `s` counts from the first of them.
class Matrices {
 public:
  __device__ Matrices(const Params& p, uint32_t first_slice, uint32_t group)
      : p(p),
        adapter(group / p.num_experts),
        first_slice_(first_slice),
        expert_(group - adapter * p.num_experts) {}

  __device__ const Slice& slice(int s) const { return p.slices[first_slice_ + s]; }
  __device__ const uint16_t* a(int s) const { return matrix(slice(s).a); }
  __device__ const uint16_t* b(int s) const { return matrix(slice(s).b); }

  // Before `pdl_wait` this is only a guess.
  __device__ int read_rank(int s) const {
    if (!p.ranks.data) return p.rank;
    const volatile int* entry =
        p.ranks.data + (first_slice_ + s) * p.ranks.strides[0] + adapter * p.ranks.strides[1];
    return min(max(*entry, 0), p.rank);
  }

  const Params& p;
  const uint32_t adapter;

 private:
  __device__ const uint16_t* matrix(const Weights& weights) const {
    return weights.data + adapter * weights.adapter + expert_ * weights.expert;
  }

  const uint32_t first_slice_, expert_;
};

// The warps of so many `blocks` take turns, along K or along the columns.
template <class C>
struct Turns {
  __device__ explicit Turns(int blocks)
      : warp((blockIdx.x & (blocks - 1)) * kWarps + uniform(warp_index())),
        warps(blocks * kWarps) {}

  __device__ int first() const { return warp * C::kStep; }
  __device__ int stride() const { return warps * C::kStep; }

  const int warp, warps;
};

// Up to `C::kPairs` pairs that share their matrices, as a lane sees them. It has one in each octet.
template <class C>
class Tile : public Matrices {
  static_assert(C::kSlices <= 2);

 public:
  __device__ Tile(const Matrices& matrices, const uint32_t (&pairs)[C::kPairOctets], int count)
      : Matrices(matrices),
        k_turns(k_splits_of<C>(p)),
        column_turns(cluster_of<C>(p)),
        pairs_(pairs),
        count_(count) {
    unrolled<C::kSlices>([&](int s) { columns[s] = uniform(slice(s).columns); });
  }

  // After `pdl_wait`. A slice that would add nothing loses its columns. Returns whether any is
  // left.
  __device__ bool read_ranks() {
    unrolled<C::kSlices>([&](int s) { ranks[s] = read_rank(s); });
    if (C::kSlices > 1 && p.accumulate)
      unrolled<C::kSlices>([&](int s) { columns[s] = ranks[s] ? columns[s] : 0; });
    return reads_x() || !p.accumulate;
  }

  __device__ bool reads_x() const { return ranks[0] > 0 || ranks[C::kSlices - 1] > 0; }

  __device__ bool has_octet(int octet) const { return octet == 0 || 8 * octet < count_; }
  __device__ uint32_t pair(int octet) const { return pairs_[octet]; }

  // In a tensor whose first axes are [T, top_k].
  template <class T>
  __device__ T* row(const TensorView<T>& tensor, uint32_t pair, int64_t column = 0) const {
    const uint32_t token = pair / p.top_k, choice = pair - token * p.top_k;
    T* row = tensor.data + token * tensor.strides[0] + choice * tensor.strides[1] + column;
    asm volatile("" : "+l"(row));  // so that it is worked out here, and only once
    return row;
  }

  const Turns<C> k_turns, column_turns;
  int columns[C::kSlices], ranks[C::kSlices];

 private:
  const uint32_t (&pairs_)[C::kPairOctets];
  const int count_;
};

}  // namespace tilewright::lora::moe
