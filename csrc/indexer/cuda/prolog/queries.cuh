// The queries of a block's units. A unit is a stage for each step of the depth, and then one with
// its cosines in place of the tokens, and its sines in place of the weights.
//
// Each team has every second unit. They take turns at the ring, so that one encodes its product
// while the other multiplies.
#pragma once

#include "csrc/indexer/cuda/prolog/head.cuh"
#include "csrc/indexer/cuda/prolog/schedule.cuh"

namespace tilewright::indexer {

struct QueryMemory {
  Ring ring;
  Barrier hadamard_landed;
  Barrier turns[kTeams];  // the other team has asked for the last product of its unit
  alignas(8) float column_scales[kTeams][kHeadDim];

  // For one whole warp.
  __device__ void init() {
    ring.init(1);
    if (lane_index() < kTeams) turns[lane_index()].init(kWarpgroupSize);
    if (lane_index() == 0) hadamard_landed.init(1);
  }
};

constexpr int kRingRows = 6 * (2 * kSlabRows + kHeadDim);
constexpr int kQueryRows = kRingRows + 2 * kHeadDim;

__device__ __forceinline__ Panel hadamard_panel() { return first_panel().below(kRingRows); }

// From the start of one slab of a stage to that of the next.
__host__ __device__ inline int slab_pitch(const QueryPlan& plan) { return round_up(plan.rows, 8); }

__device__ __forceinline__ Tile slab_of(const EncodeParams& p, Unit unit, int slab) {
  return Tile(unit.first_slab + slab, p.plan.rows, p.tokens);
}

template <bool kMixes>
__device__ __forceinline__ void load_queries(const EncodeParams& p, QueryMemory& memory) {
  const Schedule schedule(p);
  Cursor at(memory.ring, p.ring);
  for (int n = 0; schedule.has(n); ++n) {
    const Unit unit = schedule[n];
    const int rows = unit.slabs * p.plan.rows;
    const int tokens[] = {slab_of(p, unit, 0).first_token, slab_of(p, unit, 1).first_token};
    const auto copy_slabs = [&](Panel target, const CUtensorMap& map, int depth, Barrier& filled) {
      copy_panel(target, map, MatrixCorner{0, tokens[0], depth}, filled);
      if (unit.slabs == 1) return;
      copy_panel(target.below(slab_pitch(p.plan)), map, MatrixCorner{0, tokens[1], depth}, filled);
    };
#pragma unroll 1
    for (int step = 0; step < p.steps; ++step, at.advance()) {
      const int depth = step * kStageBytes;
      Barrier& filled = at.claim(rows + kHeadDim);
      if (is_elected()) {
        copy_panel(at.weights(), p.weights, MatrixCorner{0, unit.head * kHeadDim, depth}, filled);
        copy_slabs(at.tokens(), p.q_norm, depth, filled);
      }
    }
    Barrier& filled = at.claim(2 * rows);
    if (is_elected()) {
      copy_slabs(at.tokens(), p.cos, 0, filled);
      copy_slabs(at.weights(), p.sin, 0, filled);
    }
    at.advance();
    if (kMixes && n == 0 && is_elected()) {
      load_hadamard(hadamard_panel(), p.hadamard, 0, memory.hadamard_landed);
    }
  }
}

template <bool kNeox, bool kMixes>
class QueryTeam {
 public:
  __device__ QueryTeam(const EncodeParams& p, QueryMemory& memory, int team)
      : p_(p), memory_(memory), team_(team), at_(memory.ring, p.ring) {}

  __device__ void run() {
    const Schedule schedule(p_);
    for (int n = team_; schedule.has(n); n += kTeams) {
      if (n) at_.advance(p_.steps + 1);
      const Unit unit = schedule[n];
      if (unit.slabs == 1) {
        encode<1>(n, unit);
      } else {
        encode<2>(n, unit);
      }
    }
  }

 private:
  template <int kSlabs>
  __device__ void encode(int n, Unit unit) {
    Head heads[kSlabs];
    project(n, unit, heads);
    Angles cos[kSlabs], sin[kSlabs];
    load_angles(heads, cos, sin);
    heads[0].template rotate<kNeox>(cos[0], sin[0]);

    // While one slab is mixed, the other is rotated or stored.
    Accumulator<kHeadDim> mixed;
    const Panel matrix = {uint32_t(uniform(hadamard_panel().address))};
    if constexpr (kMixes) memory_.hadamard_landed.wait(0);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      if constexpr (kMixes) heads[slab].begin_mix(mixed, matrix);
      if constexpr (kSlabs == 2) {
        if (slab == 0) heads[1].pin(), heads[1].template rotate<kNeox>(cos[1], sin[1]);
        if (slab == 1) heads[0].pin(), store(slab_of(p_, unit, 0), unit.head, heads[0]);
        heads[1 - slab].pin();
      }
      kMixes ? heads[slab].end_mix(mixed) : heads[slab].gather_vectors();
    }
    store(slab_of(p_, unit, kSlabs - 1), unit.head, heads[kSlabs - 1]);
  }

  // The scaled product of the block's `n`-th unit.
  template <int kSlabs>
  __device__ void project(int n, Unit unit, Head (&heads)[kSlabs]) {
    const int column = thread_in_group();
    const float column_scale = p_.column_scales[unit.head * kHeadDim + column];
    float token_scales[kSlabs][2];
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      const Tile slab = slab_of(p_, unit, i / 2);
      const int token = slab.first_token + min(slab_row(i % 2), slab.rows - 1);
      token_scales[i / 2][i % 2] = p_.token_scales.data[token * p_.token_scales.strides[0]];
    }
    warpgroup_sync();  // the last unit's column scales have been read

    IntegerAccumulator sums[kSlabs] = {};
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) sums[slab].pin();
    if (n) memory_.turns[team_].wait((n - 1) / kTeams);
    multiply_unit(sums);

    memory_.column_scales[team_][column] = column_scale;
    warpgroup_sync();
    const auto* pairs = reinterpret_cast<const float2*>(memory_.column_scales[team_]) + lane_part();
#pragma unroll
    for (int b = 0; b < Head::kBlocks; ++b) {
      const float2 column_scales[] = {pairs[8 * b], pairs[8 * b + 4]};
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        heads[slab].scale(b, sums[slab], token_scales[slab], column_scales);
      }
    }
  }

  // Only this team feeds the tensor cores now, so the bookkeeping goes between a stage's products.
  template <int kSlabs>
  __device__ void multiply_unit(IntegerAccumulator (&sums)[kSlabs]) {
    Barrier* previous = nullptr;
    const int pitch = uniform(slab_pitch(p_.plan));
    Operand<false> tokens = columns_of(at_.tokens(), 0), weights = columns_of(at_.weights(), 0);
    const auto multiply_columns = [&](int k) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        multiply(sums[slab], tokens.advanced(slab * pitch * Panel::kRowBytes).advanced(32 * k),
                 weights.advanced(32 * k));
      }
    };
#pragma unroll 1
    for (int step = 0; step < p_.steps; ++step) {
      at_.await_filled();
      begin_products();
      multiply_columns(0);
      multiply_columns(1);
      commit_products();
      await_products<1>();
      if (step) previous->arrive_as_warp();
      previous = &at_.emptied();
      at_.advance();
      multiply_columns(2);
      multiply_columns(3);
      commit_products();
      tokens = columns_of(at_.tokens(), 0), weights = columns_of(at_.weights(), 0);
    }
    // Until the angles land, the other team could not tell their stage's next phase from its last.
    at_.await_filled();
    memory_.turns[1 - team_].arrive();
    await_products();
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) sums[slab].pin();
    previous->arrive_as_warp();
  }

  template <int kSlabs>
  __device__ void load_angles(Head (&heads)[kSlabs], Angles (&cos)[kSlabs], Angles (&sin)[kSlabs]) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      heads[slab].pin();  // there is no room for the angles beside the sums
      cos[slab].load(at_.tokens().below(slab * slab_pitch(p_.plan)));
      sin[slab].load(at_.weights().below(slab * slab_pitch(p_.plan)));
    }
    fence_async_proxy();  // or the arrival can overtake loads that are queued behind stores
    at_.emptied().arrive_as_warp();
    at_.advance();
  }

  __device__ void store(Tile slab, int head_index, const Head& head) const {
    const int own_row = slab_row(lane_part() % 2);
    const Quantiser own = head.quantiser(slab.owns(own_row));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int8_t* row = place(p_.q, slab.first_token + slab_row(half), head_index);
      head.store_codes(half, of_row(half, own.gain), row, slab.owns(slab_row(half)));
    }
    if (slab.owns(own_row) && lane_part() < 2) {
      *place(p_.q_scale, slab.first_token + own_row, head_index) = own.scale;
    }
  }

  template <class T>
  __device__ static T* place(const Strided<T>& tensor, int token, int head) {
    return tensor.data + token * tensor.strides[0] + head * tensor.strides[1];
  }

  const EncodeParams& p_;
  QueryMemory& memory_;
  const int team_;
  Cursor at_;
};

}  // namespace tilewright::indexer
