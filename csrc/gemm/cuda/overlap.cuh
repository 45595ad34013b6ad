// `gemm` on the kernel of overlap/kernel.cuh. It has a 16-bit result in whole vectors, and no c or
// activation. With block scales it has no bias either.
#pragma once

#include "csrc/common/cuda/gemm/scheduled.cuh"
#include "csrc/common/cuda/gemm/types.cuh"
#include "csrc/gemm/cuda/overlap/kernel.cuh"

namespace tilewright::gemm {
namespace overlap {

// For a tile's rows and columns. An absent scale counts as 1.
struct ScalesAndBias {
  alignas(8) float row_scales[kSide], column_scales[kSide], bias[kSide];
};

struct NoVectors {};

template <class D>
struct Dense : Tile<2> {
  using Problem = gemm::Problem;
  static constexpr bool kHasBlockScales = D::kHasBlockScales;
  using Vectors = std::conditional_t<kHasBlockScales, NoVectors, ScalesAndBias>;

  struct Params {
    TileSchedule schedule;
    Problem problem;
    Maps maps;
    float alpha;
    bool is_bare;

    explicit Params(const Problem& p) : problem(p), maps(p, kConsumers, p.m) {}

    void retarget() {
      const Problem& p = problem;
      maps.retarget(p), alpha = p.alpha;
      is_bare = alpha == 1 && !p.row_scale.data && !p.column_scale.data && !p.column_bias.data;
    }
  };

  static Footprint footprint(const Params&) {
    return {kRows, kSide, kSide, kWarps, sizeof(float), true, true};
  }
  static Kernel<Params> kernel(const Params& params, int workers) {
    return kernel_of<Dense>(params.problem, workers);
  }

  class Finder {
   public:
    __device__ Finder(const Params& params)
        : m_(params.problem.m), scheduler_(params.schedule, blockIdx.x) {}

    __device__ Job next() {
      WorkTile work;
      if (!scheduler_.next(work)) return {};
      const int row = work.tile_m * kRows;
      return {work.batch, row, min(m_ - row, +kRows), work.tile_n * kSide};
    }

   private:
    const int m_;
    TileScheduler scheduler_;
  };

  template <class Acquire>
  __device__ __forceinline__ static void load(const Problem& p, const Job& job, Acquire acquire) {
    float values[3][kSide / kWarpSize];
    const auto read = [](auto& target, const Vector& vector, int first, int end) {
      with_type<float>(vector.data, vector.type, [&](const auto* data) {
        unrolled<kSide / kWarpSize>([&](int i) {
          const int index = min(first + i * kWarpSize + lane_index(), end - 1);
          target[i] = data ? float(data[index * vector.stride]) : 1;
        });
      });
    };
    read(values[0], p.row_scale, job.row, p.m);
    read(values[1], p.column_scale, job.column, p.n);
    read(values[2], p.column_bias, job.column, p.n);
    Vectors& vectors = acquire();
    float* const targets[] = {vectors.row_scales, vectors.column_scales, vectors.bias};
    for_each(values,
             [&](float x, int which, int i) { targets[which][i * kWarpSize + lane_index()] = x; });
  }

  // It gives the bits of `Epilogue`.
  __device__ __forceinline__ static void finish(const Params& params, const Vectors& vectors,
                                                int row, int half, Half& values) {
    if (params.is_bare) return;
    const Problem& p = params.problem;
    const uint32_t thread = unhoisted(thread_in_group());
    const auto of_column = [&](const float* vector, int j) {
      const float2 two =
          reinterpret_cast<const float2*>(vector)[32 * half + j / 2 * 4 + lane_part(thread)];
      return j % 2 ? two.y : two.x;
    };
    if constexpr (!kHasBlockScales) {
      if (p.row_scale.data || p.column_scale.data) {
        for_each(values, [&](float& x, int i, int j) {
          const float of_row = vectors.row_scales[row + lane_row(thread) + 8 * i];
          x = times(x, times(of_row, of_column(vectors.column_scales, j)));
        });
      }
    }
    if (params.alpha != 1)
      for_each(values, [&](float& x, int, int) { x = times(x, params.alpha); });
    if constexpr (!kHasBlockScales) {
      if (p.column_bias.data)
        for_each(values, [&](float& x, int, int j) { x = plus(x, of_column(vectors.bias, j)); });
    }
  }

  __device__ static bool writes_itself(const Problem&, const Vectors&, int, Coord3,
                                       const WarpBuffer&) {
    return false;
  }
};

}  // namespace overlap

template <class D>
using Overlap = Scheduled<overlap::Dense<D>>;

}  // namespace tilewright::gemm
