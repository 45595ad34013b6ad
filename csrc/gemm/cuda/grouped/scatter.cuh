// From a warpgroup's accumulators, which hold a job's rows as their columns, to those rows of out.
// They turn round in shared memory, so that eight threads write a whole line.
#pragma once

#include "csrc/gemm/cuda/grouped/jobs.cuh"

namespace tilewright::gemm::grouped {

// For jobs of up to `kMaxRows` rows.
template <int kMaxRows>
class Scatter {
 public:
  // `smem` has twice `kRowsAtOnce` rows, and its halves take turns.
  __device__ Scatter(const Problem& p, SmemTile smem) : p_(p), smem_(smem) {}

  // The warpgroup has 64 columns of out from `column` on.
  template <class Accs>
  __device__ __forceinline__ void write(Accs& acc, bool is_bf16, const QueuedJob& queued, int rows,
                                        int column) {
    const int thread = unhoisted(thread_in_group()), lane = lane_index(thread);
    if (p_.weights.data) weigh(acc, queued.weights + 2 * lane_part(thread), rows);
    column += thread % 8 * 8;
    char* const out = static_cast<char*>(p_.out.data) + 2 * int64_t{column};
    const uint32_t row_bytes = 2 * p_.out.row_stride;
    const uint32_t in = smem_.vector(lane / 16 * 8 + lane % 8, thread / 32 * 2 + lane / 8 % 2);
    const uint32_t back = smem_.vector(thread / 8, thread % 8);
#pragma unroll
    for (int first = 0; first < kMaxRows; first += kRowsAtOnce) {
      if (first >= rows) return;
      half_ ^= kRowsAtOnce * SmemTile::kRowBytes;
      const auto place = [&](int i) { return half_ + 16 * i * SmemTile::kRowBytes; };
      int targets[2];
      unrolled<2>([&](int i) {
        const int block = first / 16 + i;
        stmatrix<true>(in + place(i),
                       is_bf16 ? rounded<bf16>(acc, block) : rounded<fp16>(acc, block));
        targets[i] = queued.out_rows[16 * block + thread / 8];
      });
      warpgroup_sync();
      const Packed<8> values[] = {load_shared(back + place(0)), load_shared(back + place(1))};
      unrolled<2>([&](int i) {
        store_vector(out + uint64_t{uint32_t(targets[i])} * row_bytes, values[i],
                     targets[i] >= 0 && column < p_.n);
      });
    }
  }

 private:
  // `weights` starts at the lane's first row.
  template <class Accs>
  __device__ __forceinline__ static void weigh(Accs& acc, const float* weights, int rows) {
#pragma unroll
    for (int row = 0; row < kMaxRows; row += 8) {
      if (row % 64 == 0 && row >= rows) return;
      const float2 two = *reinterpret_cast<const float2*>(weights + row);
      unrolled<4>([&](int i) { acc[row / 2 + i] *= i % 2 ? two.y : two.x; });
    }
  }

  const Problem& p_;
  const SmemTile smem_;
  uint32_t half_ = 0;
};

}  // namespace tilewright::gemm::grouped
