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

__device__ __forceinline__ const float* locate(const Matrix& scales, int batch, int row, int step) {
  return static_cast<const float*>(scales.data) + batch * scales.batch_stride +
         row * scales.row_stride + step * scales.column_stride;
}

// One short job is too little notice for memory, so a warp that is further ahead fetches them.
__device__ __forceinline__ void prefetch_scales(const Problem& p, const Job& job, int step) {
  const int row = job.row + lane_index() * (job.rows - 1) / (kWarpSize - 1);
  const auto prefetch = [](const float* at) { asm volatile("prefetch.global.L1 [%0];" ::"l"(at)); };
  prefetch(locate(p.a_scales, 0, row, step));
  prefetch(locate(p.b_scales, job.batch, job.column / kScaleBlock, step));
}

class TurnFactors {
 public:
  // Each asks for a turn, from which so many steps are `left`: the first of `job`, in which `row`
  // is the warp's first, or the next.
  __device__ __forceinline__ void move_to(const Problem& p, const Job& job, int row, int left) {
    const uint32_t thread = unhoisted(thread_in_group());
    b_ = locate(p.b_scales, job.batch, job.column / kScaleBlock, lane_part(thread));
    unrolled<2>([&](int i) {
      const int own = min(row + lane_row(thread) + 8 * i, job.rows - 1);
      a_[i] = locate(p.a_scales, 0, job.row + own, lane_part(thread));
    });
    read(job.rows && lane_part(thread) < left);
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
  __device__ void move_to(const Problem&, const Job&, int, int) {}
  __device__ void advance(const Problem&, int) {}
  __device__ NoFactors of_step(int) const { return {}; }
};

}  // namespace tilewright::gemm::overlap
