// Multi-LoRA for large batches, where the time is the bytes of x and y.
//
// Tiles hold up to 128 tokens, so that an adapter's weights cross from the L2 seldom. The shrink
// and the expand are separate launches, which lets the expand be cut into many small blocks that
// sweep y in the order of memory. Both kernels have two warpgroups, of 64 tokens each.
#pragma once

#include <algorithm>

#include "csrc/common/cuda/wgmma.cuh"
#include "csrc/lora/cuda/operands.cuh"

namespace tilewright::lora::prefill {

constexpr int kTokens = 128;
constexpr int kThreads = 2 * kWarpgroupSize;

}  // namespace tilewright::lora::prefill
