// The delta net's sequences: their chunks, whether they resume, and their checkpoints.
#pragma once

#include "csrc/gated_delta_rule/cuda/prefill/pieces.cuh"

namespace tilewright::gated_delta_rule::prefill {

// One of the plan's. It has no tokens if it is padding, or if a replay's tensors end before it.
struct PlannedChunk {
  Sequence sequence;
  int begin, end;

  __device__ PlannedChunk(const NetParams& p, int number)
      : PlannedChunk(p, __ldcg(p.chunk_indices + 2 * number),
                     __ldcg(p.chunk_indices + 2 * number + 1)) {}

 private:
  __device__ PlannedChunk(const NetParams& p, uint32_t index, int place)
      : sequence(p, index < p.sequences ? index : 0), begin(sequence.begin + place * kChunk) {
    end = index < p.sequences && sequence.row >= 0 ? min(begin + kChunk, sequence.end) : begin;
  }
};

__device__ __forceinline__ bool resumes(const NetParams& p, int sequence) {
  const TensorView<const bool>& flags = p.has_initial_state;
  return !flags.data ||
         __ldcg(reinterpret_cast<const char*>(flags.data) + sequence * flags.strides[0]);
}

// The token before which a sequence's states go to `row`. With no checkpoint, it is -1.
struct Checkpoint {
  int token = -1, row = 0;

  Checkpoint() = default;
  __device__ Checkpoint(const NetParams& p, const Sequence& sequence) {
    if (!p.checkpoint_offsets.data) return;
    const int64_t offset = read_index(p.checkpoint_offsets, sequence.index);
    row = row_named(p, read_index(p.checkpoint_indices, sequence.index));
    if (row >= 0 && 0 < offset && offset <= sequence.end - sequence.begin && offset % kChunk == 0)
      token = sequence.begin + offset;
  }
};

}  // namespace tilewright::gated_delta_rule::prefill
