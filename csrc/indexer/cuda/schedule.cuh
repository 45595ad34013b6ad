// Which queries a block of the second kernel makes. _cuda_plan.py chooses the numbers.
#pragma once

#include "csrc/indexer/cuda/ring.cuh"

namespace tilewright::indexer {

// One slab of tokens, or two, times one head of `w_qb`.
struct Unit {
  int first_slab, slabs, head;
};

// Units are dealt in rounds. Blocks past `early_blocks` find no SM until the first kernel ends, and
// sit out the first `head_start` rounds. Double units load less for each token, so they come first,
// and single ones even out the end.
class Schedule {
 public:
  __device__ explicit Schedule(const EncodeParams& p) : p_(p) {
    const QueryPlan& plan = p.plan;
    const int slabs = ceil_div(p.tokens, plan.rows), block = blockIdx.x;
    const int units = slabs * p.heads - plan.double_units;
    const int early_units = plan.head_start * plan.early_blocks;
    const auto share_of = [&](int count, int blocks) {
      return count > block ? ceil_div(count - block, blocks) : 0;
    };
    pairs_ = slabs / 2 * p.heads;
    early_count_ =
        block < plan.early_blocks ? share_of(min(units, early_units), plan.early_blocks) : 0;
    count_ = early_count_ + share_of(units - early_units, plan.blocks);
  }

  __device__ int count() const { return count_; }

  __device__ Unit operator[](int n) const {
    const QueryPlan& plan = p_.plan;
    const int index = blockIdx.x + (n < early_count_ ? n * plan.early_blocks
                                                     : plan.head_start * plan.early_blocks +
                                                           (n - early_count_) * plan.blocks);
    if (index < plan.double_units) return {index / p_.heads * 2, 2, index % p_.heads};
    // Two single units stand for each pair of slabs that is left, and then comes any odd slab.
    const int single = index + plan.double_units, is_paired = single < 2 * pairs_;
    const int pair = is_paired ? single / 2 : single - pairs_;
    return {pair / p_.heads * 2 + (is_paired ? single % 2 : 0), 1, pair % p_.heads};
  }

 private:
  const EncodeParams& p_;
  int pairs_, early_count_, count_;
};

}  // namespace tilewright::indexer
