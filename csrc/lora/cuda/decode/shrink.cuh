// hidden = scale * x A^T for one tile, by one team.
//
// Each block takes a run of K. Its warps take one group of ranks each, and where there are fewer
// groups than warps, several "ways" share a group, with a part of the run each (batch.cuh). The
// partial sums then make two hops through distributed shared memory, in quads of four ranks:
//
//   scatter   every warp sends each quad to the block that owns it      barrier: partials_in
//   reduce    the owner adds them in a fixed order, and sends the
//             rounded sum to all blocks                                 barrier: hidden_in
//
// More than eight groups take several passes.
#pragma once

#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/lora/cuda/decode/batch.cuh"
#include "csrc/lora/cuda/decode/hidden.cuh"
#include "csrc/lora/cuda/decode/tile.cuh"

namespace tilewright::lora::decode {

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
  using Accs = typename Batch<C>::Accs;

 public:
  __device__ ShrinkPass(const Work<C>& tile, float4* inbox) : tile_(tile), inbox_(inbox) {}

  __device__ void multiply_and_scatter(int pass) {
    pass_ = pass;
    groups_ = min(count_groups(tile_) - pass * kWarps, kWarps);
    ways_ = tile_.is_ordered() ? share_of(order().chains, tile_.team())
                               : small_quotient(kWarps, groups_);
    quads_ = groups_ * kHalves * tile_.count * 4;
    share_ = share_of(quads_, tile_.team());
    const int way = small_quotient(warp_index(), groups_), group = warp_index() - way * groups_;
    if (way >= ways_) return pdl_wait();

    const Walk<C> walk(tile_, way, ways_);
    const Place place = locate(group * kHalves);
    Batch<C> batch(tile_, place.slice, place.rank, walk.range);
    if (C::kVectorised && tile_.p.prefetches) {
      batch.prefetch();
      if (tile_.is_ordered() || C::kLeads)
        batch.prefetch_chain();  // which is long, or slow to come
    }
    pdl_wait();
    const float scale = scale_of(tile_.p, tile_.adapter);
    batch.load();
    if (threadIdx.x == 0) announce(scale);
    Accs acc = {};
#pragma unroll 1
    for (int k = walk.range.begin; k + walk.jump(k) < walk.range.end; k += walk.jump(k)) {
      batch.add_to(acc);
      batch.advance(walk.jump(k));
      batch.load();
    }
    batch.add_to(acc);
    scatter(acc, group, way);
  }

  // Afterwards this pass's part of the intermediate is in every block, or in the caller's `hidden`.
  //
  // A lane group adds up one quad, and each member takes a bundle. The last warps go first, since
  // the first are the likeliest to be starting an expand.
  __device__ void reduce() const {
    const int lane_bits = 31 - __clz(tile_.is_ordered() ? order().bundles : min(senders(), 8));
    const int lanes = 1 << lane_bits, member = threadIdx.x & (lanes - 1);
    const int lanes_needed = round_up(owned() << lane_bits, kWarpSize);
#pragma unroll 1
    for (int lane = threadIdx.x ^ (kThreads - kWarpSize); lane < lanes_needed; lane += kThreads) {
      const int slot = min(lane >> lane_bits, owned() - 1);
      const Quad quad = describe(first_owned() + slot);
      tile_.shared.partials_in.wait(pass_);
      const float4 sum = add_partials(slot, member, lanes);
      if (slot == lane >> lane_bits) publish(quad, sum, member, lanes);
    }
    if (tile_.stages() == Stages::kBoth) tile_.shared.hidden_in.wait(pass_);
  }

 private:
  struct Place {
    int slice, rank;
  };

  struct Quad {
    int token;
    Place place;
    int true_ranks;  // from its first on
    IntermediateQuad<T>* hidden;
  };

  __device__ const SumOrder& order() const { return tile_.p.sum_order; }
  __device__ int senders() const { return tile_.team() * ways_; }
  __device__ int first_owned() const { return tile_.block_in_team() * share_; }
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

  __device__ void announce(float scale) const {
    const int bytes = owned() * senders() * sizeof(float4);
    if (tile_.stages() == Stages::kBoth)
      tile_.shared.hidden_in.arrive_and_expect_tx(quads_ * sizeof(IntermediateQuad<T>));
    tile_.shared.scale = scale;
    tile_.shared.partials_in.arrive_and_expect_tx(bytes);
  }

  __device__ void scatter(const Accs& acc, int group, int way) const {
    const int sender = tile_.block_in_team() * ways_ + way;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int token = j * 8 + lane_row(), c = 2 * j;
      if (token >= tile_.count) break;
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const float* low = acc[2 * half] + c;
        const float* high = acc[2 * half + 1] + c;
        const int quad = ((group * kHalves + half) * tile_.count + token) * 4 + lane_part();
        const int owner = small_quotient(quad, share_);
        st_async(tile_.in_cluster(owner), inbox_at(sender, quad - owner * share_),
                 {low[0], low[1], high[0], high[1]}, tile_.shared.partials_in);
      }
    }
  }

  // Every member of the lane group returns the same bits.
  __device__ float4 add_partials(int slot, int member, int lanes) const {
    float4 sum = {};
#pragma unroll 1
    for (int first = member; first < senders(); first += 4 * lanes) {
      float4 parts[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i * lanes < senders()) parts[i] = *inbox_at(first + i * lanes, slot);
      }
      sum = sum + parts[0] + parts[1] + parts[2] + parts[3];
    }
#pragma unroll 1
    for (int distance = 1; distance < lanes; distance *= 2) {
      const auto other = [&](float own) { return __shfl_xor_sync(kAllLanes, own, distance); };
      sum = sum + float4{other(sum.x), other(sum.y), other(sum.z), other(sum.w)};
    }
    return sum;
  }

  __device__ Quad describe(int number) const {
    const int half = small_quotient(number / 4, tile_.count),
              token = number / 4 - half * tile_.count;
    Place place = locate(half);
    place.rank += number % 4 * 4;
    return {
        token, place, tile_.ranks[place.slice] - place.rank,
        reinterpret_cast<IntermediateQuad<T>*>(tile_.hidden_at(token, place.slice, place.rank))};
  }

  __device__ void publish(const Quad& quad, float4 sum, int member, int lanes) const {
    const Params& p = tile_.p;
    float values[4] = {sum.x, sum.y, sum.z, sum.w};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      values[i] = i < quad.true_ranks ? values[i] * tile_.shared.scale : 0.0f;

    if (tile_.stages() == Stages::kBoth) {
      const IntermediateQuad<T> rounded = to_intermediate<T>(values);
#pragma unroll 1
      for (int block = member; block < tile_.team(); block += lanes)
        st_async(tile_.in_cluster(block), quad.hidden, rounded, tile_.shared.hidden_in);
    } else if (member == 0) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i < quad.true_ranks)
          write_hidden<T>(p, tile_.shared.tokens[quad.token], quad.place.slice, quad.place.rank + i,
                          values[i]);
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
