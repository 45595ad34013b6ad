// Which queries a block of the second kernel makes. cuda/schedule.py chooses the numbers.
#pragma once

#include "csrc/indexer/cuda/prolog/roles.cuh"

namespace tilewright::indexer {

// One M tile of tokens, or two, times one head of `w_qb`.
struct Unit {
  int first_m_tile, m_tiles, head;

  __device__ Tile m_tile(const EncodeParams& p, int index) const {
    return Tile(first_m_tile + index, p.plan.rows, p.tokens);
  }
};

// From the start of one M tile of a stage to that of the next.
__host__ __device__ inline int m_tile_pitch(const QueryPlan& plan) {
  return round_up(plan.rows, 8);
}

// Units are dealt in rounds. Blocks past `early_blocks` first wait for the keys and finish them,
// and so sit out `head_start` rounds. Double units load less for each token, so they come first,
// and single ones even out the end.
class Schedule {
 public:
  __device__ explicit Schedule(const EncodeParams& p) : p_(p) {}

  // Whether the block has an `n`-th unit.
  __device__ bool has(int n) const {
    return index(n) + p_.plan.double_units < p_.m_tiles * p_.heads;
  }

  __device__ Unit operator[](int n) const {
    // Two single units stand for each pair of M tiles that is left, and then comes any odd M tile.
    const unsigned heads = p_.heads, pairs = p_.m_tiles / 2u * heads;
    const unsigned single = index(n) + p_.plan.double_units;
    const bool is_double = index(n) < p_.plan.double_units;
    const bool is_half = !is_double && single < 2 * pairs;
    const unsigned pair = is_double ? index(n) : is_half ? single / 2 : single - pairs;
    return {int(pair / heads * 2 + (is_half ? single % 2 : 0)), 1 + is_double, int(pair % heads)};
  }

 private:
  __device__ int index(int n) const {
    const QueryPlan& plan = p_.plan;
    const int round = blockIdx.x < plan.early_blocks ? n : n + plan.head_start;
    const int early_rounds = min(round, plan.head_start);
    return early_rounds * plan.early_blocks + (round - early_rounds) * plan.blocks + blockIdx.x;
  }

  const EncodeParams& p_;
};

}  // namespace tilewright::indexer
