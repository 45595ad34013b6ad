// From a warpgroup's accumulators, which hold a job's rows as their columns, to those rows of out.
// They turn round in shared memory, so that eight threads write a whole line.
#pragma once

#include "csrc/gemm/cuda/grouped/jobs.cuh"

namespace tilewright::gemm::grouped {

class Scatter {
 public:
  static constexpr int kRows = 2 * kRowsAtOnce;  // of an smem tile, whose halves take turns

  __device__ Scatter(const Problem& p, SmemTile smem) : p_(p), smem_(smem) {}

  // The warpgroup has 64 columns of out from `column` on. The job has up to `kMaxRows` rows.
  template <class Out, int kMaxRows, class Accs>
  __device__ __forceinline__ void write(const Accs& acc, const QueuedJob& queued, int rows,
                                        int column) {
    const int thread = unhoisted(thread_in_group()), lane = lane_index(thread);
    column += thread % 8 * 8;
    Out* const out = static_cast<Out*>(p_.out.data) + column;
#pragma unroll
    for (int first = 0; first < kMaxRows; first += kRowsAtOnce) {
      if (first >= rows) return;
      const SmemTile half = smem_.below(turn_ ^= kRowsAtOnce);
      unrolled<2>([&](int i) {
        const int block = first / 16 + i;
        stmatrix<true>(half.vector(16 * i + lane / 16 * 8 + lane % 8, thread / 32 * 2 + lane / 8 % 2),
                       p_.weights.data ? weighted<Out>(acc, block, queued.weights, thread)
                                       : rounded<Out>(acc, block));
      });
      const int targets[] = {queued.out_rows[first + thread / 8],
                             queued.out_rows[first + thread / 8 + 16]};
      warpgroup_sync();
      const Packed<8> values[] = {load_shared(half.vector(thread / 8, thread % 8)),
                                  load_shared(half.vector(thread / 8 + 16, thread % 8))};
      unrolled<2>([&](int i) {
        store_vector(out + targets[i] * p_.out.row_stride, values[i],
                     targets[i] >= 0 && column < p_.n);
      });
    }
  }

 private:
  template <class Out, class Accs>
  __device__ __forceinline__ static Fragment weighted(const Accs& acc, int block,
                                                      const float* weights, int thread) {
    Fragment fragment;
    unrolled<4>([&](int i) {
      const float* by = weights + 16 * block + i / 2 * 8 + 2 * lane_part(thread);
      fragment.pairs[i] = pack<Out>(acc.pair(block, i)[0] * by[0], acc.pair(block, i)[1] * by[1]);
    });
    return fragment;
  }

  const Problem& p_;
  const SmemTile smem_;
  int turn_ = 0;
};

}  // namespace tilewright::gemm::grouped
