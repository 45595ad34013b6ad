// Which units of work a block of the first kernel takes. _cuda_plan.py chooses the numbers.
//
// A key unit is a tile of tokens times `wk` and `w_proj`, over one part of the depth. A query unit
// is a tile of tokens times one head of `w_qb`. A block does its key units first.
#pragma once

#include "csrc/common/cuda/numeric.cuh"
#include "csrc/indexer/cuda/params.h"

namespace tilewright::indexer {

// The last tile moves back to end with the tokens, since the copy engine is slow to fill rows with
// zeros. Its first rows then repeat those of the tile before.
struct Tile {
  int first_token, repeated_rows, rows;

  __device__ Tile(int index, int rows, int tokens)
      : first_token(min(index * rows, tokens - rows)),
        repeated_rows(index * rows - first_token),
        rows(rows) {}

  __device__ bool owns(int row) const { return row >= repeated_rows && row < rows; }
};

struct KeyUnit {
  Tile tile;
  int part, first_run, end_run;

  __device__ static int count(const ProjectParams& p) {
    return ceil_div(p.sizes.tokens, p.plan.key_rows) * p.plan.parts;
  }

  __device__ KeyUnit(const ProjectParams& p, int index)
      : tile(index / p.plan.parts, p.plan.key_rows, p.sizes.tokens), part(index % p.plan.parts) {
    const int runs = p.sizes.hidden_pitch / kRunDepth;
    first_run = part * runs / p.plan.parts;
    end_run = (part + 1) * runs / p.plan.parts;
  }
};

struct QueryUnit {
  Tile tile;
  int head;
  bool is_spare;  // it only keeps step with the other block, when the heads are odd in number
};

// The blocks of a cluster take neighbouring heads of one tile. Units are dealt in rounds, and the
// clusters that have a key unit more than the others sit out the first `head_start` rounds.
class QuerySchedule {
 public:
  __device__ explicit QuerySchedule(const ProjectParams& p) : p_(p) {
    const int size = p.plan.cluster, cluster = blockIdx.x / size;
    clusters_ = gridDim.x / size;
    early_clusters_ = clusters_ - ceil_div(KeyUnit::count(p) % gridDim.x, size);
    place_ = clusters_ - 1 - cluster;
    first_round_ = place_ < early_clusters_ ? 0 : p.plan.head_start;
    head_groups_ = ceil_div(p.sizes.heads, size);
    units_ = ceil_div(p.sizes.tokens, p.plan.query_rows) * head_groups_;
  }

  __device__ bool has(int n) const { return index(n) < units_; }

  __device__ QueryUnit operator[](int n) const {
    const int head = index(n) % head_groups_ * p_.plan.cluster + blockIdx.x % p_.plan.cluster;
    return {Tile(index(n) / head_groups_, p_.plan.query_rows, p_.sizes.tokens),
            min(head, p_.sizes.heads - 1), head >= p_.sizes.heads};
  }

 private:
  __device__ int index(int n) const {
    const int round = first_round_ + n, early_rounds = min(round, p_.plan.head_start);
    return early_rounds * early_clusters_ + (round - early_rounds) * clusters_ + place_;
  }

  const ProjectParams& p_;
  int clusters_, early_clusters_, place_, first_round_, head_groups_, units_;
};

}  // namespace tilewright::indexer
