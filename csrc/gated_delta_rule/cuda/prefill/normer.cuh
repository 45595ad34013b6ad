// The warpgroups that norm every second chunk's outputs, on their way from both blocks of a helped
// pair to memory.
//
// A pair with no helper leaves that to gated_norm.cu. It has no registers for another warpgroup,
// and its producers or its scorer take longer over it than that kernel does.
#pragma once

#include "csrc/gated_delta_rule/cuda/prefill/stages.cuh"

namespace tilewright::gated_delta_rule::prefill {

constexpr int kNormers = 2;

// It follows its chunks as another consumer only to learn where they end.
__device__ __forceinline__ void norm_outputs(const NetParams& p, Stage* stages, int normer) {
  constexpr int kRows = kChunk / kNormers;
  __shared__ GatedNorm::Weights weights[kNormers][kDim / 8];
  const GatedNorm norm(p, weights[normer]);
  norm.share_weights();
#pragma unroll 1
  for (Chunks at(stages, {uint32_t(own_block())});; at.advance(kPair)) {
    at.consumer_wait();
    Stage& stage = at.stage();
    if (stage.chunk.is_end) return;
    stage.empty.arrive();
    stage.outputs_full.wait(at.phase());
    const auto load = [&](int row, int block) {
      const uint32_t address = StageTiles(at.index()).v().vector(row, norm.vector());
      return __builtin_bit_cast(Packed<8>, ld_dsmem(block, address));
    };
    if (stage.outputs.tokens > normer * kRows)
      norm.write<kRows, false>(stage.outputs, normer * kRows, load);

    // An arrival does not wait for loads from the cluster, so it must follow their use.
    stage.outputs_empty.arrive();
    __syncwarp();
    if (lane_index() == 0) stage.outputs_empty.arrive_in(~at.step % kPair);
  }
}

}  // namespace tilewright::gated_delta_rule::prefill
