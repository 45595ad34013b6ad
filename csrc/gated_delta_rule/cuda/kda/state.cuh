// The warpgroup that carries a state through its records.
//
// It holds the state transposed, as that of prefill/state.cuh does, but in two halves of 64
// columns, which take turns. With K, Q and U for a record's read keys, queries and written keys, a
// turn is:
//
//   D = (v^T - S^T K^T diag(n)) W
//   o^T = (S^T Q^T + D P) diag(m)
//   S^T = S^T diag(decays) + D U
//
// The outputs take the place of v.
#pragma once

#include "csrc/gated_delta_rule/cuda/kda/stages.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/products.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/state_tile.cuh"

namespace tilewright::gated_delta_rule::kda {

using prefill::Fragments, prefill::StateTile, prefill::Tokens;

class State {
  using Rounded = Fragment[kDim / 16];

 public:
  __device__ State(const KdaParams& p, Stage* stages, PipelineStage* value_tiles)
      : p_(p), at_(stages), values_(value_tiles) {}

  __device__ void run() {
    for_each_unit(p_, [&](const Unit& unit, int tokens) {
      if (unit.row < 0) clear({unit.run.batch, unit.run.token, unit.run.head, tokens});
      carry(unit);
    });
    if (!p_.bounds.data) return;
#pragma unroll 1
    for (int head = blockIdx.x; head < p_.heads; head += gridDim.x) {
      const int end = prefill::bound(p_, p_.sequences);
      clear({0, 0, head, prefill::bound(p_, 0)}), clear({0, end, head, p_.tokens - end});
    }
  }

 private:
  __device__ void carry(const Unit& unit) {
    const bool has_row = p_.state.data && unit.row >= 0;
    unrolled<2>([&](int half) {
      halves_[half] = {};
      if (has_row && half < unit.halves) move<false>(unit, half, kGiven);
    });

    if (unit.halves == 1) {
      advance_alone(halves_[0], unit.turns());
      halves_[1] = {};  // which frees its registers above
    } else {
#pragma unroll 1
      for (int turn = 0; turn < unit.turns(); ++turn) {
        if (turn % 2 == 0) {
          await_record(at_), take_turn(halves_[0]);
        } else {
          take_turn(halves_[1]), release_record();
        }
      }
    }

#pragma unroll 1
    for (int kind = has_row && p_.state_indices.data ? kGiven : kFinal; kind <= kFinal; ++kind) {
      unrolled<2>([&](int half) {
        if (p_.states[kind].view.data && half < unit.halves) move<true>(unit, half, kind);
      });
    }
  }

  // Writes zeros to the outputs.
  __device__ void clear(const Run& run) const {
#pragma unroll 1
    for (int row = thread_in_group() / 16; row < run.tokens; row += kWarpgroupSize / 16)
      store_vector(run.place_in(p_.o, row) + threadIdx.x % 16 * 8, {});
  }

  template <bool kWrites>
  __device__ void move(const Unit& unit, int half, int kind) {
    const TensorView<>& view = p_.states[kind].view;
    const int row = kind == kGiven ? unit.row : unit.index, column = unit.column_at(half);
    float* first =
        static_cast<float*>(view.data) + offset_of(view, row, unit.run.head, 0) + column * kDim;
    if (view.is_wide && view.strides[2] == 1 && view.strides[3] == kDim &&
        uintptr_t(first) % 8 == 0)
      return kWrites ? prefill::write_columns(halves_[half], first)
                     : prefill::read_columns(halves_[half], first);
    const auto copy = [](float& value, auto* place) {
      kWrites ? void(*place = value) : void(value = *place);
    };
    prefill::for_each_in_memory(halves_[half], p_, kind, row, unit.run.head, copy, column);
  }

  // With the other half in registers, there is room for one accumulator and half of `before`.
  __device__ void take_turn(StateTile& state) {
    Rounded before;
    Tokens sums;
    Fragments left;
    start_recall(sums, before, state, at_);
    values_.consumer_wait();
    warpgroup_wait();
    start_writes(sums, left);
    decay(state, 0);
    warpgroup_wait();
    round(left, sums);

    start_queries(sums, before, 0);
    warpgroup_wait();
    unrolled<kBlocks>([&](int block) { before[block] = rounded_anew(state, kBlocks + block); });
    start_queries(sums, before, 1);
    prefill::multiply<bf16>(sums, left, tile(kP), true);
    decay(state, 1);
    prefill::multiply<bf16>(state, left, tile(kWrittenKeys), true);
    warpgroup_wait<1>();
    store_outputs(sums);
    warpgroup_wait();
    state.fence_operand();
  }

  // The same sums in the same order, with the MMAs of the outputs in the shadow of the others.
  __device__ void advance_alone(StateTile& state, int turns) {
    Rounded before;
    Tokens sums, outputs;
    Fragments left;
    const auto find_writes = [&] {
      prefill::read_with<bf16>(outputs, before, tile(kQueries));
      values_.consumer_wait();
      warpgroup_wait<1>();
      start_writes(sums, left);
      decay(state, 0), decay(state, 1);
      warpgroup_wait();
      outputs.fence_operand();
    };
    const auto start_update = [&] {
      round(left, sums);
      prefill::multiply<bf16>(state, left, tile(kWrittenKeys), true);
      prefill::multiply<bf16>(outputs, left, tile(kP), true);
    };
    await_record(at_), start_recall(sums, before, state, at_);
    find_writes();
#pragma unroll 1
    while (--turns) {
      start_update();
      await_record(at_.after(1));
      warpgroup_wait<1>();
      state.fence_operand();
      start_recall(sums, before, state, at_.after(1));
      warpgroup_wait<1>();
      store_outputs(outputs), release_record();
      find_writes();
    }
    start_update();
    warpgroup_wait();
    state.fence_operand();
    store_outputs(outputs), release_record();
  }

  __device__ static void await_record(Chunks at) {
    at.consumer_wait(), at.stage().inputs.loaded.wait(at.phase());
  }
  __device__ void release_record() { at_.stage().empty.arrive(), at_.advance(); }

  __device__ SmemTile tile(int tile) const { return StagedRecord(at_.index()).tile(tile); }
  __device__ const RecordFactors& factors() const { return StagedRecord(at_.index()).factors(); }
  __device__ uint32_t values_of(int block) const {
    return prefill::values_of<bf16>(values_in(values_.index()), block);
  }

  __device__ static void start_recall(Tokens& sums, Rounded& before, const StateTile& state,
                                      Chunks at) {
    unrolled<kDim / 16>([&](int block) { before[block] = rounded<bf16>(state, block); });
    prefill::read_with<bf16>(sums, before, StagedRecord(at.index()).tile(kReadKeys));
  }

  // `sums` has what the state recalls, and will have the writes.
  __device__ void start_writes(Tokens& sums, Fragments& left) const {
    sums.fence_operand();
    prefill::Factors key_reads;
    unrolled<kBlocks>([&](int block) { left[block] = ldmatrix<true>(values_of(block)); });
    read(key_reads, factors().key_reads);
    prefill::subtract<bf16>(left, sums, key_reads);
    prefill::multiply<bf16>(sums, left, tile(kW), false);
  }

  __device__ static void round(Fragments& left, Tokens& sums) {
    sums.fence_operand();
    unrolled<kBlocks>([&](int block) { left[block] = rounded<bf16>(sums, block); });
  }

  __device__ void store_outputs(Tokens& outputs) {
    outputs.fence_operand();
    prefill::Factors query_reads;
    read(query_reads, factors().query_reads);
    scale_columns(outputs, query_reads);
    unrolled<kBlocks>(
        [&](int block) { stmatrix<true>(values_of(block), rounded<bf16>(outputs, block)); });
    values_.stage().empty.arrive(), values_.advance();
  }

  // ptxas would keep the result of the same instruction. This one differs only on overflow.
  __device__ static Fragment rounded_anew(const StateTile& state, int block) {
    Fragment fragment;
    unrolled<4>([&](int i) {
      const float* pair = state.pair(block, i);
      asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;"
          : "=r"(fragment.pairs[i])
          : "f"(pair[1]), "f"(pair[0]));
    });
    return fragment;
  }

  // Starts on half of the channels.
  __device__ void start_queries(Tokens& sums, const Fragment* state, int half) const {
    warpgroup_arrive();
    unrolled<kBlocks>([&](int step) {
      wgmma<bf16>(sums, state[step], columns_of(tile(kQueries + 2 * half), step), half || step);
    });
    warpgroup_commit_batch();
  }

  __device__ void decay(StateTile& state, int half) const {
    unrolled<kBlocks>([&](int own) {
      const PerToken::Columns decays = factors().decays[half].of_block(own);
      const int block = half * kBlocks + own;
      unrolled<4>([&](int i) {
        state.pair(block, i)[0] *= decays.of_pair(i).x;
        state.pair(block, i)[1] *= decays.of_pair(i).y;
      });
    });
    state.fence_operand();
  }

  const KdaParams& p_;
  Chunks at_;
  Pipeline<StaticState<kValueTiles>> values_;
  StateTile halves_[2];
};

}  // namespace tilewright::gated_delta_rule::kda
