// The tiles of a grouped GEMM, which only the device can count.
//
// A group's rows are cut into equal chunks, as few as the tile allows. A tile is one chunk by 128
// columns. Tiles are numbered group by group, so those that run together share operands in the L2.
#pragma once

#include "csrc/common/cuda/gemm/tile_scheduler.cuh"
#include "csrc/gemm/cuda/grouped/problem.h"

namespace tilewright::gemm::grouped {

constexpr int kTileColumns = 128;

struct Schedule {
  FastDivmod chunk_rows;  // at most
  FastDivmod across;
  int* dealt;  // counts the tiles that were dealt on demand, if they are
};

// A tile. One with no rows ends a block's work.
struct Job {
  int group, first_row, rows, first_column;
  int is_whole_group;  // so that no other tile reads its columns of b
};

// A warp's walk through the groups, with one for each lane at a time. It ends at the first offset
// that falls or passes the rows, so no two tiles share a row.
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
    return p_.offsets.is_wide ? __ldca(static_cast<const int64_t*>(address))
                              : __ldca(static_cast<const int*>(address));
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
    if (chunks == 1) return {group, first_row, rows, int(tile) * kTileColumns, true};
    constexpr uint32_t kBand = 8;
    const uint32_t top = s_.across.div(tile) / kBand * kBand, height = min(chunks - top, kBand);
    const uint32_t place = tile - top * s_.across.divisor;
    const int each = round_up((rows + chunks - 1) / chunks, 16);
    const int above = (top + place % height) * each;
    return {group, first_row + above, min(each, rows - above), int(place / height) * kTileColumns};
  }

  const Problem& p_;
  const Schedule& s_;
  int first_group_, next_group_ = 0, first_chunk_, end_chunk_ = 0;  // of the warp's groups
  int first_row_, rows_, chunks_;                                   // of the lane's
};

}  // namespace tilewright::gemm::grouped
