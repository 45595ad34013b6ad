// How a kernel reads the plan, whose layout lora/table.py describes.
//
// A CUDA graph may replay a launch after an update of more tokens than the launch has. The launch
// then sees the plan of its own tokens: the sort is stable, so each tile only loses its last rows,
// and the tiles that lose them all are skipped.
//
// The plan may be read before `pdl_wait`, since an update ends with a launch that writes none of
// it.
#pragma once

#include "csrc/common/cuda/ptx/ld_st.cuh"
#include "csrc/common/cuda/ptx/mma.cuh"
#include "csrc/lora/cuda/params.h"

namespace tilewright::lora {

// Up to 16 or 128 tokens of one adapter.
struct Tile {
  int adapter, start, count, first_token;
  int block;  // among the tile's blocks

  // The whole block puts the tile's tokens in shared memory, and leaves in `count` how many of them
  // are the launch's. Later rows repeat the first, so that loads need no bounds.
  template <int kRows>
  __device__ void share_tokens(const Params& p, int (&tokens)[kRows]) {
    const int token = threadIdx.x < count ? __ldcg(p.order + start + threadIdx.x) : p.tokens;
    const bool is_served = token < p.tokens;
    if (threadIdx.x < kRows) tokens[threadIdx.x] = is_served ? token : first_token;
    count = __syncthreads_count(is_served);
  }
};

// Whole warps call its methods.
class Plan {
 public:
  __device__ explicit Plan(const Params& p) : p_(p), header_(__ldcg(p.header)) {}

  __device__ bool has_adapter(int token) const {
    return token < tokens() && __ldcg(p_.ids + token) >= 0;
  }

  // -1 for every kind of padding.
  __device__ int adapter_of(int token) const {
    const int adapter = token < p_.tokens ? __ldcg(p_.ids + token) : -1;
    return token < tokens() ? adapter : -1;
  }

  __device__ int spread() const { return header_.w; }

  // How many tiles this launch takes, from the first on: none if its predicate fails.
  __device__ int count_tiles(TileSize size) const {
    int small = header_.x, large = header_.y;
    if (outgrows_launch()) small = search(kSmallTile).count, large = search(kLargeTile).count;
    const Predicate& predicate = p_.predicate;
    const bool dense = 4 * (int64_t{small} - predicate.bias) >= int64_t{predicate.slope} * large;
    const int tiles = dense ? large : small;
    const bool open = dense == (size == kLargeTile) && tiles >= predicate.least &&
                      tiles <= predicate.most && spread() >= predicate.spread;
    return open ? tiles : 0;
  }

  // That of the launch's block number `place`, when each tile has `blocks`. Past the last tile, its
  // count is 0.
  __device__ Tile tile(TileSize size, uint32_t place, uint32_t blocks) const {
    int index = place / blocks;
    const int block = place - index * blocks;
    int4 record = __ldcg(p_.tiles[size] + index);  // does not wait for the header
    if (outgrows_launch()) {
      index = search(size, index).index;
      if (index < all_tiles(size)) record = __ldcg(p_.tiles[size] + index);
    }
    const int count = index < all_tiles(size) ? record.z : 0;
    return {record.x, record.y, count, record.w, block};
  }

 private:
  struct Found {
    int count, index;
  };

  __device__ int all_tiles(TileSize size) const {
    return size == kSmallTile ? header_.x : header_.y;
  }
  __device__ int tokens() const { return header_.z; }
  __device__ bool outgrows_launch() const { return __builtin_expect(tokens() > p_.tokens, 0); }

  // Counts the tiles that hold any of the launch's tokens, and finds number `wanted` among them.
  __device__ Found search(TileSize size, int wanted = 0) const {
    const int total = all_tiles(size);
    int count = 0, found = total;
#pragma unroll 1
    for (int first = 0; first < total; first += kWarpSize) {
      const int index = first + lane_index();
      const bool is_served = index < total && __ldcg(&p_.tiles[size][index].w) < p_.tokens;
      const uint32_t lanes = __ballot_sync(kAllLanes, is_served);
      if (is_served && count + __popc(lanes & ((1u << lane_index()) - 1)) == wanted) found = index;
      count += __popc(lanes);
    }
    return {count, __reduce_min_sync(kAllLanes, found)};
  }

  const Params& p_;
  const int4 header_;
};

}  // namespace tilewright::lora
