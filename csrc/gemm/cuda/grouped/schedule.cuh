// The tiles of a grouped GEMM, which only the device can count.
//
// A group's rows are cut into equal chunks, as few as the tile allows. A tile is one chunk by
// `tile_n` columns. Tiles are numbered group by group, so those that run together share operands in
// the L2.
#pragma once

#include "csrc/common/cuda/gemm/tile_scheduler.cuh"
#include "csrc/common/cuda/ptx/ld_st.cuh"
#include "csrc/common/cuda/warp.cuh"
#include "csrc/gemm/cuda/grouped/problem.h"

namespace tilewright::gemm::grouped {

struct Schedule {
  FastDivmod chunk_rows;  // at most
  FastDivmod across;
  FastDivmod grain;  // of which a chunk has a whole number, unless it ends its group
  int* dealt;        // counts the tiles that were dealt on demand, if they are
};

// A tile. One with no rows ends a block's work.
struct Job {
  int group, first_row, rows, first_column;
  int is_whole_group;  // so that no other tile reads its columns of b
};

// The block's next, as one warp finds it.
__device__ __forceinline__ int tile_after(int tile, const Problem& p, const Schedule& s) {
  if (p.deals_on_demand) tile = uniform(lane_index() == 0 ? atomicAdd(s.dealt, 1) : 0);
  return tile + gridDim.x;
}

// A sorted row's place by `gather` or `scatter`, or -1 for padding.
__device__ __forceinline__ int look_up(const TensorView<>& indices, int row, int limit) {
  const uint64_t index = indices.data ? read_index(indices, row) : row;
  return index < limit ? int(index) : -1;
}

// A warp's walk through the groups, with one for each lane at a time. It ends at the first offset
// that falls or passes the rows, so no two tiles share a row.
//
// A guess reads the offsets while the kernel ahead may still write them, so it keeps out of the L1.
template <bool kIsGuess = false>
class GroupWalk {
 public:
  __device__ GroupWalk(const Problem& p, const Schedule& s) : p_(p), s_(s) {}

  // Spares the walk all but one wait for the L2.
  __device__ void prefetch() const {
    constexpr int kSector = 8;
    unrolled<2>([&](int i) {
      const int group = min((i * kWarpSize + lane_index() + 1) * kSector, p_.batches);
      asm volatile("prefetch.global.L1 [%0];" ::"l"(offset_at(group)));
    });
  }

  // `tile` may not be less than the last one.
  __device__ __forceinline__ Job find(int tile) {
    const int chunk = s_.across.div(tile);
    while (chunk >= end_chunk_) {
      if (next_group_ >= p_.batches) return {};
      read_next_groups();
    }
    const int end = first_chunk_ + running_sum(chunks_);
    const int lane = __popc(__ballot_sync(kAllLanes, end <= chunk));
    const auto of_group = [&](int value) { return __shfl_sync(kAllLanes, value, lane); };
    return cut(first_group_ + lane, of_group(first_row_), of_group(rows_), of_group(chunks_),
               tile - of_group(end - chunks_) * s_.across.divisor);
  }

 private:
  __device__ const void* offset_at(int group) const {
    return static_cast<const int*>(p_.offsets.data) +
           (group * p_.offsets.strides[0] << p_.offsets.is_wide);
  }
  __device__ int64_t offset(int group) const {
    const void* address = offset_at(min(group, p_.batches));
    const auto read = [](const auto* entry) { return kIsGuess ? __ldcg(entry) : __ldca(entry); };
    return p_.offsets.is_wide ? read(static_cast<const int64_t*>(address))
                              : read(static_cast<const int*>(address));
  }

  __device__ __forceinline__ void read_next_groups() {
    first_group_ = next_group_;
    const int group = first_group_ + lane_index();
    const int64_t first = offset(group), end = offset(group + 1);
    const uint32_t bad = __ballot_sync(kAllLanes, first < 0 || end < first || end > p_.m);
    const bool is_padding = bad << (kWarpSize - 1 - lane_index());
    first_row_ = first, rows_ = is_padding ? 0 : end - first;
    chunks_ = s_.chunk_rows.div(rows_ + s_.chunk_rows.divisor - 1);
    first_chunk_ = end_chunk_, end_chunk_ += __reduce_add_sync(kAllLanes, chunks_);
    next_group_ = bad ? p_.batches : first_group_ + kWarpSize;
  }

  // A group's tiles go down a band of chunks before they go right.
  __device__ __forceinline__ Job cut(int group, int first_row, int rows, uint32_t chunks,
                                     uint32_t tile) const {
    if (chunks == 1) return {group, first_row, rows, int(tile) * p_.tile_n, true};
    constexpr uint32_t kBand = 8;
    const uint32_t top = s_.across.div(tile) / kBand * kBand, height = min(chunks - top, kBand);
    const uint32_t place = tile - top * s_.across.divisor;
    const uint32_t grains = s_.grain.div(rows + s_.grain.divisor - 1), chunk = top + place % height;
    const Cut cut = {int(grains / chunks), int(grains % chunks)};
    const int above = cut.start(chunk) * s_.grain.divisor;
    const int end = min(cut.start(chunk + 1) * s_.grain.divisor, rows);
    return {group, first_row + above, end - above, int(place / height) * p_.tile_n};
  }

  const Problem& p_;
  const Schedule& s_;
  int first_group_, next_group_ = 0, first_chunk_, end_chunk_ = 0;  // of the warp's groups
  int first_row_, rows_, chunks_;                                   // of the lane's
};

}  // namespace tilewright::gemm::grouped
