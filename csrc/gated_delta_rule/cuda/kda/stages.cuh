// The units that a block of the scan works through, and the barriers between its warpgroups.
//
// The block's n-th chunk uses stage n % 3, and its n-th turn (state.cuh) the tile n % 2 of v. A
// stage's barriers, in order:
//
//   loaded    a producer has brought the inputs, or a record that was prepared ahead
//   full      the record is there
//   empty     the state is done with it
//
// As in prefill/stages.cuh, some waits that a chain of barriers implies are there for racecheck.
#pragma once

#include "csrc/gated_delta_rule/cuda/kda/record.cuh"

namespace tilewright::gated_delta_rule::kda {

constexpr int kStages = 3, kPreparers = 2, kValueTiles = 2;

struct Stage : PipelineStage {
  Inputs inputs;
};

using Chunks = Pipeline<StaticState<kStages>, Stage>;

__device__ __forceinline__ SmemTile values_in(int tile) { return StagedRecord(kStages).tile(tile); }

// One head of a sequence, with both halves of its columns or one.
struct Unit {
  Run run;
  int index, row;  // of the sequence
  int first_half, halves;

  __device__ int turns() const { return run.chunks() * halves; }
  __device__ int half_at(int turn) const { return turn & (halves - 1); }
  __device__ int column_at(int turn) const { return (first_half + half_at(turn)) * kColumns; }
  __device__ Run rest_at(int turn) const { return run.from_chunk(turn >> (halves - 1)); }
};

// Calls `visit` with each of the block's units, and the tokens of its sequence even if padding.
template <class Visit>
__device__ __forceinline__ void for_each_unit(const KdaParams& p, Visit visit) {
#pragma unroll 1
  for (int n = blockIdx.x; n < p.sequences * p.heads * p.splits; n += gridDim.x) {
    const int whole = n >> (p.splits - 1);
    const prefill::Sequence sequence(p, prefill::sequence_at(p, whole / p.heads));
    const Run run = run_of(sequence, whole % p.heads);
    const bool is_split = p.splits == 2 && run.tokens > p.split_above;
    const Unit unit =
        uniform(Unit{run, sequence.index, sequence.row, n & (p.splits - 1), 2 - is_split});
    if (unit.first_half + unit.halves <= 2) visit(unit, sequence.end - sequence.begin);
  }
}

}  // namespace tilewright::gated_delta_rule::kda
