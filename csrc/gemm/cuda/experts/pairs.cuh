// Finds the experts of pairs, and sorts a few of them with no table.
#pragma once

#include "csrc/common/cuda/ptx/ld_st.cuh"
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/common/cuda/warp.cuh"
#include "csrc/gemm/cuda/experts/routing.h"

namespace tilewright::gemm {

// Keeps the compiler from putting off the work that leads to an address.
template <class T>
__device__ __forceinline__ T* pinned(T* address) {
  asm volatile("" : "+l"(address));
  return address;
}

// A token and one of its choices.
struct Pair {
  int token, choice;

  __device__ Pair(const Sorting& p, uint32_t index)
      : token(index / p.top_k), choice(index % p.top_k) {}

  __device__ int* place(const Sorting& p) const {
    return p.places.data + token * p.places.strides[0] + choice * p.places.strides[1];
  }
};

// Padding gets the expert after the last.
template <int kCount>
__device__ __forceinline__ void map_to_experts(const Sorting& p, uint64_t (&ids)[kCount]) {
  if (p.has_map) {
    for (uint64_t& id : ids) id = id < p.mapped_experts ? read_index(p.expert_map, id) : -1;
  }
  for (uint64_t& id : ids) id = id < p.experts ? id : p.experts;
}

// Every block holds all pairs, as keys that order them. An expert's offset, or a pair's place, is
// then the count of smaller keys, which a team of threads finds.
constexpr int kCountingTeam = 4, kCountsInBlock = kFewPairs / kCountingTeam;

constexpr int count_sorting_blocks(const Sorting& p) {
  return ceil_div(p.experts + 1 + p.pairs, kCountsInBlock);
}

// For a block of `kFewPairs` threads. It works out all that it can before it waits.
__device__ __forceinline__ void wait_and_sort_few(const Sorting& p) {
  __shared__ alignas(16) int keys[kFewPairs];
  const int task = blockIdx.x * kCountsInBlock + threadIdx.x / kCountingTeam;
  const int member = threadIdx.x % kCountingTeam, index = task - p.experts - 1;
  const Pair read(p, threadIdx.x), own(p, max(index, 0));
  TensorView<> id = p.topk_ids;
  id.data = pinned(static_cast<int*>(id.data) +
                   ((read.token * id.strides[0] + read.choice * id.strides[1]) << id.is_wide));
  int* const result =
      pinned(index < 0 ? p.offsets.data + task * p.offsets.strides[0] : own.place(p));
  pdl_wait();

  uint64_t expert[] = {threadIdx.x < p.pairs ? uint64_t(read_index(id, 0)) : UINT64_MAX};
  map_to_experts(p, expert);
  keys[threadIdx.x] = expert[0] * kFewPairs + threadIdx.x;
  __syncthreads();
  const int key = index < 0 ? task * kFewPairs : keys[index % kFewPairs];
  int count = 0;
#pragma unroll 2
  for (int first = 0; first < p.pairs; first += 4 * kCountingTeam) {
    const int4 four = reinterpret_cast<const int4*>(keys + first)[member];
    count += (four.x < key) + (four.y < key) + (four.z < key) + (four.w < key);
  }
  for (int step = 1; step < kCountingTeam; step *= 2)
    count += __shfl_xor_sync(kAllLanes, count, step);
  if (member || index >= p.pairs) return;
  const bool is_padding = index >= 0 && key >= p.experts * kFewPairs;
  *result = is_padding ? -1 : count;
  if (index >= 0 && p.gather.data)
    p.gather.data[count * p.gather.strides[0]] = is_padding ? -1 : own.token;
}

}  // namespace tilewright::gemm
