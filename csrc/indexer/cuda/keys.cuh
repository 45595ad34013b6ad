// A team's share of key units: 64 of the tile's tokens, times all of `wk` and `w_proj`.
//
// Tensor cores truncate their running sum, which shows in a head weight that nearly cancels. So
// they sum one run of the depth at a time, and the runs are added outside them, in order. One part
// of all the runs then gives the bits that a part for each run does.
#pragma once

#include "csrc/indexer/cuda/products.cuh"
#include "csrc/indexer/cuda/ring.cuh"
#include "csrc/indexer/cuda/schedule.cuh"

namespace tilewright::indexer {

class KeyTeam {
 public:
  __device__ KeyTeam(const ProjectParams& p, KeyRing& ring, int team)
      : p_(p), ring_(ring), first_row_(team * kSlabRows) {}

  __device__ void run() {
    for (int index = blockIdx.x; index < KeyUnit::count(p_); index += gridDim.x) {
      const KeyUnit unit(p_, index);
      wait_for_predecessor();
      Sums total = {};
      for (int run = unit.first_run; run < unit.end_run; ++run) add_run(total);
TRACE(2, threadIdx.x == 0) // TRACE
      store(unit, total);
TRACE(3, threadIdx.x == 0) // TRACE
    }
  }

 private:
  using Sums = Accumulator<kSumColumns>;

  __device__ void add_run(Sums& total) {
    Sums sums;
    int previous;
#pragma unroll
    for (int step = 0; step < kStagesInRun; ++step, at_.advance()) {
      ring_.filled[at_.stage].wait(at_.lap);
      begin_products();
#pragma unroll
      for (int k = 0; k < kProductsInStage; ++k) {
        multiply(sums, columns_of(at_.tokens().below(first_row_), k), columns_of(at_.weights(), k),
                 step || k);
      }
      commit_products();
      if (step) {
        await_products<1>();
        ring_.emptied[previous].arrive_as_warp();
      }
      previous = at_.stage;
    }
    await_products();
    sums.pin();
    ring_.emptied[previous].arrive_as_warp();
#pragma unroll
    for (int i = 0; i < kSumColumns / 2; ++i) total.quads[i / 4][i % 4] += sums.quads[i / 4][i % 4];
  }

  // Of each 16 columns, vector t gets columns 2t, 2t + 1, 2t + 8 and 2t + 9.
  __device__ void store(const KeyUnit& unit, const Sums& total) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row_ + slab_row() + 8 * half;
      if (!unit.tile.owns(row)) continue;
      const int64_t token = unit.tile.first_token + row;
      float* target = p_.sums + (token * p_.plan.parts + unit.part) * kSumColumns;
#pragma unroll
      for (int block = 0; block < kSumColumns / 16; ++block) {
        const float *left = total.pair(block, half), *right = total.pair(block, half + 2);
        reinterpret_cast<float4*>(target)[4 * block + lane_part()] = {left[0], left[1], right[0],
                                                                      right[1]};
      }
    }
  }

  const ProjectParams& p_;
  KeyRing& ring_;
  const int first_row_;
  KeyRing::Cursor at_;
};

}  // namespace tilewright::indexer
