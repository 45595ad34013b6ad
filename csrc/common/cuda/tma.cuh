// Copies by the copy engine. One thread asks for each.
#pragma once

#include "csrc/common/cuda/shared.cuh"
#include "csrc/common/cuda/tensor_map.h"

namespace tilewright {

// True in one lane of a whole warp, and always the same. The compiler then knows that a copy's
// operands need no loop over the lanes.
__device__ __forceinline__ bool is_elected() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// The first value of a panel in a tensor of `map_panels`, outermost axis first.
struct Corner {
  int batch, row, head, column;
};

// The bytes are counted on `barrier`.
__device__ __forceinline__ void copy_panel(Panel target, const CUtensorMap& map, Corner at,
                                           Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(target.address),
      "l"(&map), "r"(at.column), "r"(at.head), "r"(at.row), "r"(at.batch),
      "r"(shared_address(&barrier))
      : "memory");
}

// The same for a tensor of `map_matrices`.
struct MatrixCorner {
  int batch, row, column;
};

__device__ __forceinline__ void copy_panel(Panel target, const CUtensorMap& map, MatrixCorner at,
                                           Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(target.address),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.batch), "r"(shared_address(&barrier))
      : "memory");
}

// The same into each of the cluster's blocks that has a bit in `blocks`, and on each one's barrier.
__device__ __forceinline__ void broadcast_panel(Panel target, const CUtensorMap& map,
                                                MatrixCorner at, Barrier& barrier,
                                                uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(target.address),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.batch), "r"(shared_address(&barrier)),
      "h"(blocks)
      : "memory");
}

// Asks the L2 for a panel. That is safe even while an earlier kernel still writes it.
__device__ __forceinline__ void prefetch_panel(const CUtensorMap& map, MatrixCorner at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
               "r"(at.column), "r"(at.row), "r"(at.batch));
}

__device__ __forceinline__ void store_panel(const CUtensorMap& map, Corner at, Panel source) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(at.column), "r"(at.head), "r"(at.row), "r"(at.batch), "r"(source.address)
      : "memory");
}

__device__ __forceinline__ void store_panel(const CUtensorMap& map, MatrixCorner at, Panel source) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(at.column), "r"(at.row), "r"(at.batch), "r"(source.address)
      : "memory");
}

// Waits until all but this thread's latest `kPending` stores have read their panels.
template <int kPending>
__device__ __forceinline__ void await_store_sources() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Copies some of this block's shared memory to the same place in the cluster's `block`, and counts
// the bytes, a multiple of 16, on that block's copy of `barrier`.
__device__ __forceinline__ void mirror(int block, uint32_t address, int bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, "
      "[%3];" ::"r"(address_in(block, address)),
      "r"(address), "r"(bytes), "r"(address_in(block, &barrier))
      : "memory");
}

// Copies `bytes`, a multiple of 16, between 16-byte boundaries, and counts them on `barrier`.
__device__ __forceinline__ void copy_bytes(uint32_t target, const void* source, int bytes,
                                           Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(target),
      "l"(source), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

}  // namespace tilewright
