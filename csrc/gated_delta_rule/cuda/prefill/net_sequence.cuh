// A sequence of the delta net: whether it resumes, and its checkpoint.
#pragma once

#include "csrc/gated_delta_rule/cuda/prefill/pieces.cuh"

namespace tilewright::gated_delta_rule::prefill {

// The token before which a sequence's states go to `row`. With no checkpoint, it is -1.
struct Checkpoint {
  int token = -1, row = 0;
};

struct NetSequence : Sequence {
  bool resumes;
  Checkpoint checkpoint;

  __device__ NetSequence(const NetParams& p, int n)
      : NetSequence(p, n, flag_of(p.has_initial_state, n), {p.checkpoint_offsets, n},
                    {p.checkpoint_indices, n}) {}

 private:
  // The arguments are on their way while the base reads its own.
  __device__ NetSequence(const NetParams& p, int n, uint32_t flag, Index offset, Index saved)
      : Sequence(p, n), resumes(flag) {
    if (begin == end) row = -1;  // it keeps its rows, even if it is new
    const int64_t tokens = offset.value();
    checkpoint.row = row_named(p, saved.value());
    if (checkpoint.row >= 0 && 0 < tokens && tokens <= end - begin && tokens % kChunk == 0)
      checkpoint.token = begin + tokens;
  }

  __device__ static uint32_t flag_of(const TensorView<const uint8_t>& flags, int n) {
    return flags.data ? __ldcg(flags.data + n * flags.strides[0]) : 1;
  }
};

template <class P>
using SequenceOf = std::conditional_t<kIsNet<P>, NetSequence, Sequence>;

}  // namespace tilewright::gated_delta_rule::prefill
