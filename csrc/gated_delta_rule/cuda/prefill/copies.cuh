// What the prefill asks of the copy engine beyond tma.cuh, for tensors of `map_panels`.
#pragma once

#include "csrc/common/cuda/tma.cuh"

namespace tilewright::gated_delta_rule::prefill {

// True in one lane of a whole warp, and always the same. The compiler then knows that a copy's
// operands need no loop over the lanes.
__device__ __forceinline__ bool leads() {
  uint32_t is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(is_elected));
  return is_elected;
}

__device__ __forceinline__ void store_panel(const CUtensorMap& map, Corner at, Panel source) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(at.column), "r"(at.head), "r"(at.row), "r"(at.batch), "r"(source.address)
      : "memory");
}

}  // namespace tilewright::gated_delta_rule::prefill
