// The warpgroup that carries the state from chunk to chunk.
//
// It holds 64 columns of S transposed, as an accumulator. Everything is then an MMA with its left
// operand in registers, and nothing on the path from one state to the next touches shared memory:
//
//   R = v^T - (S^T k^T) exp(G)           what the state fails to recall
//   D = R W                              what each token writes
//   S^T = exp(G_last) S^T + (D exp(G_last - G)) k
//   o^T = (S^T q^T) exp(G) + D P         with the state from before
//
// The two MMAs of the outputs are not on that path, so they run while it goes through registers:
// that with q while R is found, and that with P while the next state is rounded.
//
// Without `kOutputs`, it finds columns of a piece's P or, from the identity and no values, its Phi.
//
// In fp16, all of these are held at the scales of range.cuh.
#pragma once

#include "csrc/gated_delta_rule/cuda/prefill/products.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/range.cuh"

namespace tilewright::gated_delta_rule::prefill {

template <class T, class Blocks, bool kOutputs>
class State {
  static constexpr int kOutputMmas = kOutputs ? 1 : 0;

 public:
  __device__ State(const PrefillParams& p, Stage* stages, bool finds_phi = false)
      : p_(p), at_(stages), finds_phi_(finds_phi) {}

  template <bool kMayKeep = false>
  __device__ void run() {
    if (kMayKeep) state_ = {};
#pragma unroll 1
    for (;; at_.advance()) {
      Chunk chunk = await_chunk(at_);
      if (chunk.is_end) return;
      if (!kMayKeep || stage().route.source.kind != kKept) start(stage().route);
      if (!chunk.tokens) stage().ready.wait(at_.phase());
      if (!chunk.tokens && !chunk.is_last) {
        release();
        at_.advance();
        chunk = await_chunk(at_);
      }
      if (chunk.tokens) advance(chunk.is_last);
      finish();
    }
  }

 private:
  __device__ Stage& stage() const { return at_.stage(); }
  __device__ StageTiles tiles() const { return StageTiles(at_.index()); }

  __device__ static Chunk await_chunk(Chunks at) {
    at.consumer_wait();
    return at.stage().chunk;
  }

  __device__ void release() const {
    stage().empty.arrive();
    __syncwarp();
    if (lane_index() == 0) stage().released.arrive_in(Blocks::solver_of(at_.step));
  }

  __device__ void start(const StateRoute& route) {
    const StateRow source = route.source;
    if (finds_phi_) {
      fill_identity(state_);
    } else if (!kOutputs || !source.exists()) {
      state_ = {};
    } else if (source.is_mapped(p_)) {
      read_staged(state_, p_.states[source.kind], tiles());
      fence_async_proxy();  // or the release could overtake these reads, and a copy overwrite them
    } else {
      for_each_in_memory(state_, p_, source.kind, source.row, route.head,
                         [](float& value, auto* place) { value = *place; });
    }
  }

  // If both targets are mapped, they have the same layout.
  __device__ void finish() {
    const StateRoute route = stage().route;
    if constexpr (kOutputs) {
      const StateRow staged = route.targets[0].is_mapped(p_) ? route.targets[0] : route.targets[1];
      if (staged.is_mapped(p_)) {
        warpgroup_sync();  // every warp is done with q and k
        write_staged(state_, p_.states[staged.kind], tiles());
      }
      release();
      StateRow target = route.targets[0];
#pragma unroll 1
      for (int i = 0; i < 2; ++i, target = route.targets[1]) {
        if (!target.exists() || target.is_mapped(p_)) continue;
        for_each_in_memory(state_, p_, target.kind, target.row, route.head,
                           [](float value, auto* place) { *place = value; });
      }
    } else {
      release();
      const int cut = route.targets[0].row;
      write_columns(state_, map_column(p_, cut, route.head, finds_phi_ * kDim + own_column()));
    }
  }

  // Goes through the unit's chunks, and stops at the last. A turn of the loop runs from the middle
  // of one chunk to that of the next, which is the only point with no MMA under way.
  __device__ void advance(bool is_last) {
    Fragment state[kDim / 16];
    Tokens recalled, writes, outputs;
    if constexpr (kIsScaled<T>) scales_.enter(state_);
    start_recall(recalled, state, tiles());
    find_writes(writes, outputs, recalled, state);
    while (!is_last) {
      start_update(outputs, writes);
      is_last = await_chunk(at_.after(1)).is_last;
      warpgroup_wait<kOutputMmas>();
      state_.fence_operand();
      start_recall(recalled, state, StageTiles(at_.after(1).index()));
      if constexpr (kOutputs) {
        warpgroup_wait<1>();
        store_outputs(outputs);
      }
      release();
      at_.advance();
      find_writes(writes, outputs, recalled, state);
    }
    start_update(outputs, writes);
    warpgroup_wait();
    state_.fence_operand();
    if constexpr (kOutputs) store_outputs(outputs);
    if constexpr (kIsScaled<T>) scales_.leave(state_);
  }

  __device__ void start_recall(Tokens& recalled, Fragment (&state)[kDim / 16], StageTiles from) {
#pragma unroll
    for (int block = 0; block < kDim / 16; ++block) state[block] = rounded<T>(state_, block);
    read_with<T>(recalled, state, from.k(0));
  }

  // It leaves the state and the outputs decayed, and ready for what the chunk adds to them.
  __device__ void find_writes(Tokens& writes, Tokens& outputs, Tokens& recalled,
                              const Fragment (&state)[kDim / 16]) {
    if constexpr (kOutputs) read_with<T>(outputs, state, tiles().q(0));
    if constexpr (kIsScaled<T>) scales_.start_chunk(state_);
    stage().ready.wait(at_.phase());
    const StateFactors& factors = stage().factors;
    Fragments residuals = {};
    if (!finds_phi_) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block)
        residuals[block] = ldmatrix<true>(values_of<T>(tiles().v(), block));
    }
    Factors key_reads, query_reads;
    if constexpr (kOutputs) read(key_reads, factors.key_reads);
    float decay = factors.chunk_decay;
    warpgroup_wait<kOutputMmas>();
    recalled.fence_operand();
    if constexpr (!kOutputs) read(key_reads, factors.key_reads);

    if constexpr (kIsScaled<T>) {
      scales_.subtract(residuals, recalled, key_reads, stage());
    } else {
      subtract<T>(residuals, recalled, key_reads);
    }
    if constexpr (kOutputs) read(query_reads, factors.query_reads);
    multiply<T>(writes, residuals, Blocks::solution(at_.step).w(), false);
    if constexpr (kOutputs) {
      warpgroup_wait<1>();
      outputs.fence_operand();
    }
    read(key_writes_, factors.key_writes);
    if constexpr (kIsScaled<T>) {
      if constexpr (kOutputs) scale_all(query_reads, scales_.state_to_writes());
      scale_all(key_writes_, scales_.writes_to_next());
      decay *= scales_.state_to_next();
    }
    if constexpr (kOutputs) scale_columns(outputs, query_reads), outputs.fence_operand();
    scale_all(state_, decay);
    state_.fence_operand();
    if (kIsScaled<T> && has_keys_to_rescale(stage()))
      rescale_keys<kOutputs>(stage(), tiles(), !finds_phi_);
    warpgroup_wait();
    writes.fence_operand();
  }

  __device__ void start_update(Tokens& outputs, const Tokens& writes) {
    Tokens scaled = writes;
    scale_columns(scaled, key_writes_);
    Fragments plain, decayed;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) decayed[block] = rounded<T>(scaled, block);
    multiply<T>(state_, decayed, tiles().k(0), true);
    if constexpr (kOutputs) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) plain[block] = rounded<T>(writes, block);
      multiply<T>(outputs, plain, Blocks::solution(at_.step).p(), true);
    }
  }

  __device__ void store_outputs(Tokens& outputs) const {
    outputs.fence_operand();
    if constexpr (kIsScaled<T>) {
      Factors gains;
      read(gains, stage().range.output_gains);
      scale_all(gains, scales_.writes_to_outputs());
      scale_columns(outputs, gains);
    }
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      stmatrix<true>(values_of<T>(tiles().v(), block), rounded<T>(outputs, block));
  }

  const PrefillParams& p_;
  Chunks at_;  // the chunk at hand
  const bool finds_phi_;
  StateTile state_;
  Factors key_writes_;
  Scales scales_;
};

}  // namespace tilewright::gated_delta_rule::prefill
