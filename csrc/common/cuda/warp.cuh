// A thread's place in its warp and its warpgroup, and what the lanes of a warp do together.
#pragma once

#include "csrc/common/cuda/ptx/math.cuh"

namespace tilewright {

constexpr int kWarpgroupSize = 4 * kWarpSize;

__device__ __forceinline__ int warp_index() { return threadIdx.x / kWarpSize; }

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarpSize; }

// For a caller that brings an `unhoisted` thread index.
__device__ __forceinline__ int lane_index(uint32_t thread) { return thread % kWarpSize; }

// A value on which all lanes of a warp agree, in a form that shows the compiler so. If all branches
// around a loop are by such values, its addresses stay in the warp's scalar registers.
template <class T>
__device__ __forceinline__ T uniform(T value) {
  static_assert(sizeof(T) % 4 == 0);
  uint32_t words[sizeof(T) / 4];
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (int i = 0; i < sizeof(T) / 4; ++i) words[i] = __shfl_sync(kAllLanes, words[i], 0);
  memcpy(&value, words, sizeof(T));
  return value;
}

// Each lane gets the same bits.
__device__ __forceinline__ float sum_of_lanes(float value) {
  unrolled<5>([&](int bit) { value += __shfl_xor_sync(kAllLanes, value, 1 << bit); });
  return value;
}

// The sum over this lane and those below it.
template <class T>
__device__ __forceinline__ T running_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

__device__ __forceinline__ int warpgroup_index() { return threadIdx.x / kWarpgroupSize; }

__device__ __forceinline__ int thread_in_group() { return threadIdx.x % kWarpgroupSize; }

// The same in every lane, in a way that the compiler can see.
__device__ __forceinline__ int warp_in_group() { return uniform(warp_index() % 4); }

// True in one lane of a whole warp, and always the same. The compiler then knows that a copy's
// operands need no loop over the lanes.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

}  // namespace tilewright
