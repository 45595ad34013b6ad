// Copies by the Tensor Memory Accelerator (TMA). One thread issues each.
#pragma once

#include "csrc/common/cuda/host/tensor_map.h"
#include "csrc/common/cuda/smem_tile.cuh"
#include "csrc/common/cuda/warp.cuh"

namespace tilewright {

// The first value of an smem tile in a tensor of `map_heads`, outermost axis first.
struct Coord4 {
  int batch, row, head, column;
};

// The bytes are counted on `barrier`.
__device__ __forceinline__ void tma_load(SmemTile target, const CUtensorMap& map, Coord4 at,
                                         Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(target.address),
      "l"(&map), "r"(at.column), "r"(at.head), "r"(at.row), "r"(at.batch),
      "r"(shared_address(&barrier))
      : "memory");
}

// The same for a tensor of `map_matrices`.
struct Coord3 {
  int batch, row, column;
};

__device__ __forceinline__ void tma_load(SmemTile target, const CUtensorMap& map, Coord3 at,
                                         Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(target.address),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.batch), "r"(shared_address(&barrier))
      : "memory");
}

// How the L2 is to treat the lines that a copy reads.
__device__ __forceinline__ uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}
__device__ __forceinline__ uint64_t evict_last() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(policy));
  return policy;
}
__device__ __forceinline__ uint64_t evict_normally() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}
// That of a copy with no policy. It encodes otherwise than `evict_normally`.
__device__ __forceinline__ uint64_t evict_unchanged() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_unchanged.b64 %0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ void tma_load(SmemTile target, const CUtensorMap& map, Coord3 at,
                                         Mbarrier& barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(target.address),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.batch), "r"(shared_address(&barrier)),
      "l"(policy)
      : "memory");
}

// The same into each of the cluster's blocks that has a bit in `blocks`, and on each one's barrier.
__device__ __forceinline__ void tma_load_multicast(SmemTile target, const CUtensorMap& map,
                                                   Coord3 at, Mbarrier& barrier, uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(target.address),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.batch), "r"(shared_address(&barrier)),
      "h"(blocks)
      : "memory");
}

// Asks the L2 for an smem tile. That is safe even while an earlier kernel still writes it.
__device__ __forceinline__ void tma_prefetch(const CUtensorMap& map, Coord3 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
               "r"(at.column), "r"(at.row), "r"(at.batch));
}

__device__ __forceinline__ void tma_prefetch(const CUtensorMap& map, Coord4 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(at.column), "r"(at.head), "r"(at.row), "r"(at.batch));
}

__device__ __forceinline__ void tma_store(const CUtensorMap& map, Coord4 at, SmemTile source) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(at.column), "r"(at.head), "r"(at.row), "r"(at.batch), "r"(source.address)
      : "memory");
}

__device__ __forceinline__ void tma_store(const CUtensorMap& map, Coord3 at, SmemTile source) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(at.column), "r"(at.row), "r"(at.batch), "r"(source.address)
      : "memory");
}

// Waits until all but this thread's latest `kPending` stores have read their smem tiles.
template <int kPending>
__device__ __forceinline__ void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Copies some of this block's shared memory to the same place in the cluster's `block`, and counts
// the bytes, a multiple of 16, on that block's copy of `barrier`.
__device__ __forceinline__ void tma_copy_to_peer(int block, uint32_t address, int bytes,
                                                 Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, "
      "[%3];" ::"r"(mapa(block, address)),
      "r"(address), "r"(bytes), "r"(mapa(block, &barrier))
      : "memory");
}

// Copies `bytes`, a multiple of 16, between 16-byte boundaries, and counts them on `barrier`.
__device__ __forceinline__ void tma_load_1d(uint32_t target, const void* source, int bytes,
                                            Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(target),
      "l"(source), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

__device__ __forceinline__ void tma_prefetch_1d(const void* source, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
}

__device__ __forceinline__ void tma_store_1d(void* target, uint32_t source, int bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;" ::
          "l"(target),
      "r"(source), "r"(bytes)
      : "memory");
}

template <class... Others>
__device__ __forceinline__ void prefetch_tensor_maps(const CUtensorMap& map,
                                                     const Others&... others) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
  (prefetch_tensor_maps(others), ...);
}

}  // namespace tilewright
