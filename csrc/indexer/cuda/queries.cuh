// A team's query units, which are every second one of its block.
//
// The teams take turns at the ring, so one encodes its product while the other multiplies.
#pragma once

#include "csrc/indexer/cuda/head.cuh"
#include "csrc/indexer/cuda/schedule.cuh"

namespace tilewright::indexer {

template <int kSlabs, bool kNeox>
class QueryTeam {
 public:
  __device__ QueryTeam(const ProjectParams& p, Shared& shared, int team)
      : p_(p), shared_(shared), team_(team) {}

  // Both teams must have left the key ring.
  __device__ void run() {
    const QuerySchedule schedule(p_);
    if (!schedule.has(team_)) return;
    const int unit_stages = query_steps(p_) + 1;
    if (team_ == 0) {
      for (int stage = 0; stage < QueryRing::kStages; ++stage) release(stage);
    } else {
      at_.advance(unit_stages);
    }
    wait_for_predecessor();
    for (int n = team_; schedule.has(n); n += kTeams, at_.advance(unit_stages)) {
      const QueryUnit unit = schedule[n];
      Head heads[kSlabs];
      project(n, unit, heads);
TRACE(6, threadIdx.x % 128 == 0) // TRACE
      if (p_.mixes) shared_.hadamard_landed.wait(0);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        if (p_.mixes) heads[slab].mix();
TRACE(7, threadIdx.x % 128 == 0) // TRACE
        store(unit, slab, heads[slab]);
TRACE(8, threadIdx.x % 128 == 0) // TRACE
      }
    }
  }

 private:
  // All up to RoPE, for the block's `n`-th unit.
  __device__ void project(int n, const QueryUnit& unit, Head (&heads)[kSlabs]) {
    const int column = threadIdx.x % kWarpgroupSize;
    const float column_scale = p_.column_scales[unit.head * kHeadDim + column];
    float token_scales[kSlabs][2];
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      const int token = unit.tile.first_token + min(row(i / 2, i % 2), unit.tile.rows - 1);
      token_scales[i / 2][i % 2] = p_.token_scales.data[token * p_.token_scales.strides[0]];
    }
    warpgroup_sync();  // the last unit's column scales have been read

    IntegerAccumulator sums[kSlabs] = {};
#pragma unroll
    for (IntegerAccumulator& slab : sums) slab.pin();
    if (n) shared_.turns[team_].wait((n - 1) / kTeams);
    multiply_unit(sums);
TRACE(4, n == 0 && threadIdx.x == 0) TRACE(5, threadIdx.x % 128 == 0) // TRACE

    shared_.column_scales[team_][column] = column_scale;
    warpgroup_sync();
#pragma unroll
    for (int b = 0; b < Head::kBlocks; ++b) {
      const auto* pairs = reinterpret_cast<const float2*>(shared_.column_scales[team_] + 16 * b);
      const float2 column_scales[] = {pairs[lane_part()], pairs[4 + lane_part()]};
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        heads[slab].scale(b, sums[slab], token_scales[slab], column_scales);
      }
    }

    Angles cos[kSlabs], sin[kSlabs];
    shared_.queries.filled[at_.stage].wait(at_.lap);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      heads[slab].pin();
      cos[slab].load(at_.tokens().below(slab * kSlabRows));
      sin[slab].load(at_.weights().below(slab * kSlabRows));
    }
    release(at_.stage);
    at_.advance();
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      heads[slab].template rotate<kNeox>(cos[slab], sin[slab]);
      heads[slab].pin();
    }
  }

  __device__ void multiply_unit(IntegerAccumulator (&sums)[kSlabs]) {
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < query_steps(p_); ++step, at_.advance()) {
      shared_.queries.filled[at_.stage].wait(at_.lap);
      begin_products();
#pragma unroll
      for (int k = 0; k < kProductsInStage; ++k) {
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          multiply(sums[slab], columns_of(at_.tokens().below(slab * kSlabRows), k),
                   columns_of(at_.weights(), k));
        }
      }
      commit_products();
      await_products<1>();
      if (step) release(previous);
      previous = at_.stage;
    }
    shared_.turns[1 - team_].arrive();
    await_products();
#pragma unroll
    for (IntegerAccumulator& slab : sums) slab.pin();
    release(previous);
  }

  __device__ void store(const QueryUnit& unit, int slab, const Head& head) const {
    const Quantiser quantisers[] = {Quantiser(head.peak(0)), Quantiser(head.peak(1))};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = unit.tile.first_token + row(slab, half);
      const bool wanted = unit.tile.owns(row(slab, half)) && !unit.is_spare;
      head.store_codes(half, quantisers[half], place(p_.q, token, unit.head), wanted);
      const uint16_t scale = quantisers[half].scale();
      if (wanted && lane_part() == 0) *place(p_.q_scale, token, unit.head) = scale;
    }
  }

  __device__ void release(int stage) const {
    __syncwarp();
    if (lane_index() < p_.plan.cluster) shared_.queries.emptied[stage].arrive_in(lane_index());
  }

  __device__ static int row(int slab, int half) { return slab * kSlabRows + slab_row() + 8 * half; }

  template <class T>
  __device__ static T* place(const Strided<T>& tensor, int token, int head) {
    return tensor.data + token * tensor.strides[0] + head * tensor.strides[1];
  }

  const ProjectParams& p_;
  Shared& shared_;
  const int team_;
  QueryRing::Cursor at_;
};

}  // namespace tilewright::indexer
