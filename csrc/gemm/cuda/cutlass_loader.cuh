// Copies an operand into the stages of CUTLASS's Hopper mainloop. CUTLASS's own copies need tensor
// maps that its templates make on the host.
#pragma once

#include <cute/tensor.hpp>

#include "csrc/common/cuda/ptx/tma.cuh"
#include "csrc/gemm/cuda/pinned.cuh"

namespace tilewright::gemm {

// `Layout` is the mainloop's, of [row, k, stage]. A stage is a run of slabs, each as wide as the
// swizzle. `kSharers` blocks have the same stages, and each sends all of them a part of every slab.
template <class T, class Layout, bool kIsKMajor, int kSharers>
class CutlassLoader {
  static constexpr int kRows = cute::size<0>(Layout{}), kTileK = cute::size<1>(Layout{});
  static constexpr int kWidth = 16 << decltype(cute::get_swizzle_portion(Layout{}))::num_bits;
  static constexpr int kLength = kWidth / sizeof(T), kLines = kIsKMajor ? kRows : kTileK;
  static constexpr int kSlabs = kRows * kTileK / (kLines * kLength);

  __host__ __device__ static constexpr int offset(int line, int place, int stage) {
    const auto plain = cute::get_nonswizzle_portion(Layout{});
    return kIsKMajor ? plain(line, place, stage) : plain(place, line, stage);
  }

 public:
  static constexpr Box kBox = {kLines / kSharers, kLength, kIsKMajor};

  // This block is number `sharer` of those that have a bit in `sharers`.
  __device__ CutlassLoader(const CUtensorMap& map, const Matrix& matrix, const void* stages,
                           int sharer, uint16_t sharers)
      : map_(map),
        is_batched_(matrix.batch_stride),
        first_line_(sharer * kBox.lines),
        address_(shared_address(stages) + first_line_ * kWidth),
        sharers_(sharers) {}

  __device__ __forceinline__ void load(int batch, int tile, int step, int stage,
                                       Mbarrier& full) const {
    static_assert(offset(1, 1, 0) == kLength + 1 && offset(0, 0, 1) == kRows * kTileK &&
                  offset(kLines - 1, (kSlabs - 1) * kLength, 0) == kRows * kTileK - kLength);
    const int row = tile * kRows, k = step * kTileK;
    unrolled<kSlabs>([&](int slab) {
      const SmemTile target = {address_ + (stage * kSlabs + slab) * kLines * kWidth};
      const Coord3 at = {is_batched_ ? batch : 0, (kIsKMajor ? row : k) + first_line_,
                         (kIsKMajor ? k : row) + slab * kLength};
      if constexpr (kSharers > 1) {
        tma_load_multicast(target, map_, at, full, sharers_);
      } else {
        tma_load(target, map_, at, full);
      }
    });
  }

 private:
  const CUtensorMap& map_;
  const bool is_batched_;
  const int first_line_;
  const uint32_t address_;
  const uint16_t sharers_;
};

}  // namespace tilewright::gemm
