// hidden = scale * x A^T for one tile, by one cluster.
//
// Each block takes a run of the depth. Its warps take one group of ranks each, and where there are
// fewer groups than warps, several "ways" share a group and alternate steps. The partial sums then
// make two hops through distributed shared memory, in quads of four ranks:
//
//   scatter   every warp sends each quad to the block that owns it      barrier: partials_in
//   reduce    the owner adds them in a fixed order, and sends the
//             rounded sum to all blocks                                 barrier: hidden_in
//
// More than eight groups take several passes. Under a `SumOrder`, each way takes one chain instead.
#pragma once

#include "csrc/lora/cuda/decode/hidden.cuh"
#include "csrc/lora/cuda/decode/tile.cuh"

namespace tilewright::lora::decode {

// What each block of a cluster takes of `total`. Clusters are powers of two.
__device__ __forceinline__ int share_of(int total, int cluster) {
  return (total + cluster - 1) >> (31 - __clz(cluster));
}

// The run of the depth that this block multiplies.
template <class C>
__device__ Range depth_range(const Work<C>& tile) {
  const SumOrder& order = tile.p.sum_order;
  const int length = tile.is_ordered() ? share_of(order.chains, tile.p.cluster) * order.chain_depth
                                       : round_up(share_of(tile.p.depth, tile.p.cluster), kStep);
  const int begin = min(tile.block_in_cluster() * length, tile.p.depth);
  return {begin, min(begin + length, tile.p.depth)};
}

template <class C>
__device__ int count_groups(const Work<C>& tile) {
  int groups = 0;
#pragma unroll
  for (int s = 0; s < kMaxSlices; ++s) groups += ceil_div(tile.ranks[s], C::kGroup);
  return groups;
}

template <class C>
class ShrinkPass {
  using T = typename C::T;
  static constexpr int kHalves = C::kGroup / 16;  // a half is 16 ranks: a quad for each lane part

 public:
  __device__ ShrinkPass(const Work<C>& tile, float4* inbox) : tile_(tile), inbox_(inbox) {}

  __device__ void multiply_and_scatter(int pass) {
    pass_ = pass;
    groups_ = min(count_groups(tile_) - pass * kWarps, kWarps);
    ways_ = tile_.is_ordered() ? share_of(order().chains, tile_.p.cluster)
                               : small_quotient(kWarps, groups_);
    quads_ = groups_ * kHalves * tile_.count * 4;
    share_ = share_of(quads_, tile_.p.cluster);
    if (threadIdx.x == 0) {
      tile_.shared.partials_in.arrive_expecting(owned() * senders() * sizeof(float4));
      if (tile_.p.stages == Stages::kBoth) {
        tile_.shared.hidden_in.arrive_expecting(quads_ * sizeof(uint2));
      }
    }
    const int way = small_quotient(warp_index(), groups_), group = warp_index() - way * groups_;
    if (way >= ways_) return wait_for_predecessor();
    float sums[2 * kHalves][4] = {};
    multiply(sums, locate(group * kHalves), way);
    scatter(sums, group, way);
  }

  // Afterwards this pass's part of the intermediate is in every block, or in the caller's `hidden`.
  __device__ void reduce() const {
    const Params& p = tile_.p;
    const float scale = scale_of(p, tile_.adapter);
    tile_.shared.partials_in.wait(pass_);
    // A team of lanes adds up one quad: each member takes a bundle.
    const int team_bits = 31 - __clz(tile_.is_ordered() ? order().bundles : min(senders(), 8));
    const int team = 1 << team_bits, member = threadIdx.x & (team - 1);
    const int lanes_needed = round_up(owned() << team_bits, kWarpSize);
    for (int lane = threadIdx.x; lane < lanes_needed; lane += kThreads) {
      const int slot = lane >> team_bits;
      const float4 sum = add_partials(min(slot, owned() - 1), member, team);
      if (slot < owned()) publish(first_owned() + slot, sum, scale, member, team);
    }
    if (p.stages == Stages::kBoth) tile_.shared.hidden_in.wait(pass_);
  }

 private:
  struct Place {
    int slice, rank;
  };

  __device__ const SumOrder& order() const { return tile_.p.sum_order; }
  __device__ int senders() const { return tile_.p.cluster * ways_; }
  __device__ int first_owned() const { return tile_.block_in_cluster() * share_; }
  __device__ int owned() const { return min(max(quads_ - first_owned(), 0), share_); }

  // An odd pitch puts the senders of a quad in different banks.
  __device__ float4* inbox_at(int sender, int slot) const {
    return inbox_ + sender * (share_ | 1) + slot;
  }

  // Where one of this pass's halves starts.
  __device__ Place locate(int half) const {
    Place place = {0, (pass_ * kWarps * kHalves + half) * 16};
#pragma unroll
    for (int s = 0; s < kMaxSlices - 1; ++s) {
      const int width = round_up(tile_.ranks[s], C::kGroup);
      if (place.slice == s && place.rank >= width) place = {s + 1, place.rank - width};
    }
    return place;
  }

  __device__ void multiply(float (&sums)[2 * kHalves][4], Place place, int way) const {
    const Params& p = tile_.p;
    // Ranks are dealt to the products so that a lane ends up with four consecutive ones.
    const uint16_t* a_rows[2 * kHalves];
#pragma unroll
    for (int j = 0; j < 2 * kHalves; ++j) {
      const int rank = place.rank + j / 2 * 16 + lane_row() / 2 * 4 + j % 2 * 2 + lane_row() % 2;
      a_rows[j] = tile_.a_row(place.slice, min(rank, tile_.ranks[place.slice] - 1));
    }
    const int64_t a_stride = p.slices[place.slice].a_strides.column;
    const uint16_t* const x_rows[2] = {tile_.x_row(lane_row()), tile_.x_row(8 + lane_row())};
    Range range = depth_range(tile_);
    range.begin += way * (tile_.is_ordered() ? order().chain_depth : kStep);
    if (tile_.is_ordered()) range.end = min(range.end, range.begin + order().chain_depth);
    const int stride = tile_.is_ordered() ? kStep : ways_ * kStep;

    wait_for_predecessor();
#pragma unroll 1
    for (int k = range.begin; k < range.end; k += C::kShrinkBatch * stride) {
      Packed<8> a[C::kShrinkBatch][2 * kHalves], x[C::kShrinkBatch][2];
#pragma unroll
      for (int i = 0; i < C::kShrinkBatch; ++i) {
        const int first = k + i * stride + lane_part() * 8;
#pragma unroll
        for (int j = 0; j < 2 * kHalves; ++j) {
          a[i][j] = load_part<C, 8>(a_rows[j], a_stride, first, range.end);
        }
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          x[i][j] =
              load_part<C, 8, Reuse::kByBlock>(x_rows[j], p.x_strides.column, first, range.end);
        }
      }
#pragma unroll
      for (int i = 0; i < C::kShrinkBatch; ++i) {
#pragma unroll
        for (int pair = 0; pair < 4; pair += 2) {
#pragma unroll
          for (int j = 0; j < 2 * kHalves; ++j) {
            mma<T>(sums[j], x[i][0].pairs + pair, x[i][1].pairs + pair, a[i][j].pairs + pair);
          }
        }
      }
    }
  }

  __device__ void scatter(const float (&sums)[2 * kHalves][4], int group, int way) const {
    const int sender = tile_.block_in_cluster() * ways_ + way;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int token = j * 8 + lane_row(), c = 2 * j;
      if (token >= tile_.count) break;
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const float* low = sums[2 * half] + c;
        const float* high = sums[2 * half + 1] + c;
        const int quad = ((group * kHalves + half) * tile_.count + token) * 4 + lane_part();
        const int owner = small_quotient(quad, share_);
        send(owner, inbox_at(sender, quad - owner * share_), {low[0], low[1], high[0], high[1]},
             tile_.shared.partials_in);
      }
    }
  }

  // Every member of the team returns the same bits.
  __device__ float4 add_partials(int slot, int member, int team) const {
    float4 sum = {};
#pragma unroll 4
    for (int sender = member; sender < senders(); sender += team) {
      const float4 part = *inbox_at(sender, slot);
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    for (int distance = 1; distance < team; distance *= 2) {
      sum.x += __shfl_xor_sync(kAllLanes, sum.x, distance);
      sum.y += __shfl_xor_sync(kAllLanes, sum.y, distance);
      sum.z += __shfl_xor_sync(kAllLanes, sum.z, distance);
      sum.w += __shfl_xor_sync(kAllLanes, sum.w, distance);
    }
    return sum;
  }

  __device__ void publish(int quad, float4 sum, float scale, int member, int team) const {
    const Params& p = tile_.p;
    const int half = small_quotient(quad / 4, tile_.count), token = quad / 4 - half * tile_.count;
    const Place place = locate(half);
    const int rank = place.rank + quad % 4 * 4;
    float values[4] = {sum.x, sum.y, sum.z, sum.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[i] = rank + i < tile_.ranks[place.slice] ? values[i] * scale : 0.0f;
    }

    if (p.stages == Stages::kBoth) {
      const uint2 rounded = {pack<T>(values[0], values[1]), pack<T>(values[2], values[3])};
      uint16_t* target = tile_.hidden_at(token, place.slice, rank);
      for (int block = member; block < p.cluster; block += team) {
        send(block, target, rounded, tile_.shared.hidden_in);
      }
    } else if (member == 0) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (rank + i < tile_.ranks[place.slice]) {
          write_hidden<T>(p, tile_.shared.tokens[token], place.slice, rank + i, values[i]);
        }
      }
    }
  }

  // value / divisor, exact for values under 2^16, in a few instructions.
  __device__ static int small_quotient(int value, int divisor) {
    return static_cast<int>(__fdividef(value + 0.5f, divisor));
  }

  const Work<C>& tile_;
  float4* const inbox_;
  int pass_, groups_, ways_;
  int quads_;  // of this pass, numbered by half, then token, then lane part
  int share_;  // quads that a block owns
};

}  // namespace tilewright::lora::decode
