// Long groups in fp8, on the kernel of overlap/kernel.cuh. With a's rows on wgmma's fixed side, a
// lane needs only two rows' scales. Those rows and their scales are already sorted.
#pragma once

#include "csrc/gemm/cuda/grouped/schedule.cuh"
#include "csrc/gemm/cuda/overlap/kernel.cuh"

namespace tilewright::gemm::grouped {

template <int kConsumers>
struct LongGroups : overlap::Tile<kConsumers> {
  static constexpr int kRows = overlap::Tile<kConsumers>::kRows;
  using Problem = grouped::Problem;
  static constexpr bool kHasBlockScales = true;

  struct Params {
    Schedule schedule;
    Problem problem;
    overlap::Maps maps;
  };

  static Params params_of(const Problem& p) {
    return {{kRows, ceil_div(p.n, p.tile_n), overlap::kConsumerRows},
            p,
            overlap::Maps(p, kConsumers, p.out_rows)};
  }
  static Kernel<Params> kernel(const Params& params, int64_t blocks) {
    return overlap::kernel_of<LongGroups>(params.problem, blocks);
  }

  class Finder {
   public:
    __device__ Finder(const Params& params)
        : params_(params), walk_(params.problem, params.schedule) {
      walk_.prefetch();
    }

    __device__ __forceinline__ overlap::Job next() {
      tile_ = tile_ < 0 ? blockIdx.x : tile_after(tile_, params_.problem, params_.schedule);
      const Job job = walk_.find(tile_);
      return {job.group, job.first_row, job.rows, job.first_column};
    }

   private:
    const Params& params_;
    GroupWalk<> walk_;
    int tile_ = -1;
  };

  // For each of a job's rows. Padding has -1 for its row of out.
  struct Vectors {
    int out_rows[kRows];
    float weights[kRows];
  };

  template <class Acquire>
  __device__ __forceinline__ static void load(const Problem& p, const overlap::Job& job,
                                              Acquire acquire) {
    int targets[kRows / kWarpSize];
    unrolled<kRows / kWarpSize>([&](int i) {
      const int own = i * kWarpSize + lane_index(), row = job.row + min(own, job.rows - 1);
      const int from = look_up(p.gather, row, p.a_rows), to = look_up(p.scatter, row, p.out_rows);
      targets[i] = own < job.rows && from >= 0 ? to : -1;
    });
    Vectors& vectors = acquire();
    unrolled<kRows / kWarpSize>([&](int i) {
      const int own = i * kWarpSize + lane_index();
      vectors.out_rows[own] = targets[i];
      if (p.weights.data)
        vectors.weights[own] = p.weights.data[max(targets[i], 0) * p.weights.strides[0]];
    });
  }

  __device__ __forceinline__ static void finish(const Params& params, const Vectors& vectors,
                                                int row, int, overlap::Half& values) {
    if (!params.problem.weights.data) return;
    const float* weights = vectors.weights + row + lane_row(unhoisted(thread_in_group()));
    for_each(values, [&](float& x, int i, int) { x *= weights[8 * i]; });
  }

  // Unless all the warp's rows go to their own places. Sixteen lanes write each.
  __device__ __forceinline__ static bool writes_itself(const Problem& p, const Vectors& vectors,
                                                       int row, Coord3 at,
                                                       const overlap::WarpBuffer& buffer) {
    constexpr int kAtOnce = kConsumers == 2 ? 4 : 2;  // for want of registers
    const int lane = lane_index(unhoisted(thread_in_group())), column = lane % 16 * 8;
    const int* targets = vectors.out_rows + row;
    if (__all_sync(kAllLanes, targets[lane % 16] == at.row + lane % 16)) return false;
    char* const out = static_cast<char*>(p.out.data) + 2 * int64_t{at.column + column};
    const uint32_t row_bytes = 2 * p.out.row_stride;
#pragma unroll 1
    for (int first = 0; first < overlap::kWarpRows; first += 2 * kAtOnce) {
      Packed<8> values[kAtOnce];
      unrolled<kAtOnce>([&](int i) { values[i] = buffer.read(first + 2 * i + lane / 16, column); });
      unrolled<kAtOnce>([&](int i) {
        const int target = targets[first + 2 * i + lane / 16];
        store_vector(out + uint64_t{uint32_t(target)} * row_bytes, values[i],
                     target >= 0 && at.column + column < p.n);
      });
    }
    return true;
  }
};

}  // namespace tilewright::gemm::grouped
