// Block scales, for a kernel whose shared memory has no room for them. The four lanes that share
// two rows each read one step of a turn from global memory, a turn ahead.
#pragma once

#include "csrc/common/cuda/gemm/block_scales.cuh"
#include "csrc/common/cuda/gemm/fp8_promotion.cuh"
#include "csrc/gemm/cuda/overlap/jobs.cuh"

namespace tilewright::gemm::overlap {

struct RowFactors {
  float of_rows[2];

  __device__ float operator[](int i) const { return of_rows[i / 2 % 2]; }
};

class TurnFactors {
 public:
  // Each asks for a turn: the first of `job`, in which `row` is the warp's first, or the next, from
  // which so many steps are `left`.
  __device__ __forceinline__ void move_to(const Problem& p, const Job& job, int row) {
    const uint32_t thread = unhoisted(thread_in_group());
    const auto locate = [&](const Matrix& scales, int batch, int row) {
      return static_cast<const float*>(scales.data) + batch * scales.batch_stride +
             row * scales.row_stride + lane_part(thread) * scales.column_stride;
    };
    b_ = locate(p.b_scales, job.batch, job.column / kScaleBlock);
    unrolled<2>([&](int i) {
      a_[i] = locate(p.a_scales, 0, job.row + min(row + lane_row(thread) + 8 * i, job.rows - 1));
    });
    read(job.rows);
  }

  __device__ __forceinline__ void advance(const Problem& p, int left) {
    b_ += kTurn * p.b_scales.column_stride;
    unrolled<2>([&](int i) { a_[i] += kTurn * p.a_scales.column_stride; });
    read(lane_part() < left);
  }

  // The first step takes up the turn that was last asked for.
  __device__ __forceinline__ RowFactors of_step(int place) {
    if (place == 0) unrolled<2>([&](int i) { factors_[i] = of_a_[i] * of_b_; });
    const auto share = [&](float factor) { return __shfl_sync(kAllLanes, factor, place, kTurn); };
    return {share(factors_[0]), share(factors_[1])};
  }

 private:
  __device__ __forceinline__ void read(bool wanted) {
    load_word(of_b_, b_, wanted);
    unrolled<2>([&](int i) { load_word(of_a_[i], a_[i], wanted); });
  }

  const float *a_[2], *b_;
  float factors_[2], of_a_[2] = {}, of_b_ = 0;
};

struct NoTurnFactors {
  __device__ void move_to(const Problem&, const Job&, int) {}
  __device__ void advance(const Problem&, int) {}
  __device__ NoFactors of_step(int) const { return {}; }
};

}  // namespace tilewright::gemm::overlap
