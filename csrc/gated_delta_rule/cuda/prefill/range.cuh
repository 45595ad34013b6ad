// Keeps the operands of an fp16 prefill within fp16's range, by powers of two.
//
// Keys and queries count as multiples of rows whose lengths are in [1/2, 1), so W and P are of the
// order of 1. R and D are then amounts of state, which compare from token to token. Each warp holds
// those at one scale and its columns of the state at another, and picks both anew for each chunk.
// The scales go into factors that multiply the accumulators anyway.
//
// They come from sums of magnitudes over a lane, which bound what a stable rule can make of them.
// With r the largest such sum of R, |D| <= 16 r. With R decayed to the chunk's end, the same holds
// for D decayed, and for what the chunk adds to the state.
#pragma once

#include "csrc/gated_delta_rule/cuda/prefill/state_tile.cuh"

namespace tilewright::gated_delta_rule::prefill {

// Of values that are not negative. One that is not finite is left out, as its scale would round the
// other lanes' operands to plausible zeros.
__device__ __forceinline__ float largest_in_warp(float magnitude) {
  const uint32_t bits = isfinite(magnitude) ? __float_as_uint(magnitude) : 0;
  return __uint_as_float(__reduce_max_sync(kAllLanes, bits));
}

// A power of two. The quotient of any two is a normal fp32 number.
class Scale {
 public:
  Scale() = default;

  // The one that takes `magnitude` to just under 2^`limit`.
  __device__ Scale(float magnitude, int limit)
      : exponent_(min(max(limit - 1 - exponent_of(magnitude), -80), 40)) {}

  __device__ float value() const { return power_of_two(exponent_); }
  __device__ float inverse() const { return power_of_two(-exponent_); }
  __device__ float over(Scale other) const { return power_of_two(exponent_ - other.exponent_); }

 private:
  int exponent_;
};

// The scales of a warp's state and writes, from the start of a unit to its end.
class Scales {
 public:
  __device__ void enter(StateTile& state) {
    next_ = Scale(magnitude_of(state), kStateLimit);
    scale_all(state, next_.value());
  }

  __device__ void leave(StateTile& state) const { scale_all(state, next_.inverse()); }

  __device__ void start_chunk(const StateTile& state) {
    state_ = next_;
    state_magnitude_ = magnitude_of(state) * state_.inverse();
  }

  // Turns `values` into R, and picks the chunk's scales. `key_reads` have the minus sign.
  __device__ void subtract(Fragment (&values)[kBlocks], const Tokens& recalled, Factors& key_reads,
                           const Stage& stage) {
    Tokens missed;
    Factors gains;
    read(gains, stage.range.write_gains);
    scale_all(key_reads, state_.inverse());
    float whole[2] = {}, lasting[2] = {};
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 v = unpack<fp16>(values[block].pairs[i]), factor = key_reads[block].of_pair(i);
        missed.pair(block, i)[0] = fmaf(recalled.pair(block, i)[0], factor.x, v.x);
        missed.pair(block, i)[1] = fmaf(recalled.pair(block, i)[1], factor.y, v.y);
      }
      add_magnitudes(whole, missed, block, gains[block]);
      add_magnitudes(lasting, missed, block, stage.range.lasting_gains.of_block(block));
    }
    const float kept = state_magnitude_ * stage.factors.chunk_decay;
    writes_ = Scale(largest_in_warp(whole[0] + whole[1]), kWritesLimit);
    const float added = largest_in_warp(lasting[0] + lasting[1]);
    next_ = Scale(fmaxf(added, kept * power_of_two(kUpdateLimit - kStateLimit)), kUpdateLimit);
    scale_all(gains, writes_.value());
    scale_columns(missed, gains);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) values[block] = rounded<fp16>(missed, block);
  }

  __device__ float state_to_writes() const { return writes_.over(state_); }
  __device__ float state_to_next() const { return next_.over(state_); }
  __device__ float writes_to_next() const { return next_.over(writes_); }
  __device__ float writes_to_outputs() const { return writes_.inverse(); }

 private:
  // In base 2. The update's operand also has the keys' units in it.
  static constexpr int kStateLimit = 14, kWritesLimit = 11;
  static constexpr int kUpdateLimit = kWritesLimit - kLargestKeyUnit;

  __device__ static float magnitude_of(const StateTile& state) {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) sums[i % 4] += fabsf(state[i]);
    return largest_in_warp((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  // Of the larger of the lane's two rows, for each token.
  __device__ static void add_magnitudes(float (&sums)[2], const Tokens& tokens, int block,
                                        PerToken::Columns weights) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const float *upper = tokens.pair(block, i), *lower = tokens.pair(block, i + 1);
      const float2 weight = weights.of_pair(i);
      sums[0] = fmaf(fmaxf(fabsf(upper[0]), fabsf(lower[0])), fabsf(weight.x), sums[0]);
      sums[1] = fmaf(fmaxf(fabsf(upper[1]), fabsf(lower[1])), fabsf(weight.y), sums[1]);
    }
  }

  Scale state_, writes_, next_;
  float state_magnitude_;
};

// Every warp of the block's states gives the same answer.
__device__ __forceinline__ bool has_keys_to_rescale(const Stage& stage) {
  const PerToken& scales = stage.range.key_scales;
  const float even = scales[2 * lane_index()], odd = scales[2 * lane_index() + 1];
  return __any_sync(kAllLanes, even != 1 || odd != 1);
}

// Once a chunk is ready, only its states still read its keys. They all meet here, between their
// recall and their update, and the one that `leads` rewrites the keys.
template <bool kOutputs>
__device__ __forceinline__ void rescale_keys(const Stage& stage, StageTiles tiles, bool leads) {
  constexpr int kNamedBarrier = 6;  // those below are the block's and its warpgroups'
  named_barrier_sync(kNamedBarrier, kStates<kOutputs> * kWarpgroupSize);
  if (leads) {
    const int thread = unhoisted(thread_in_group()), token = thread % kChunk;
    const float scale = stage.range.key_scales[token];
#pragma unroll 1
    for (int vector = 0; vector < 8; ++vector) {
      const uint32_t address = tiles.k(thread / kChunk).vector(token, vector);
      Packed<8> values = load_shared(address);
#pragma unroll
      for (uint32_t& pair : values.pairs) {
        const float2 x = unpack<fp16>(pair);
        pair = pack<fp16>(x.x * scale, x.y * scale);
      }
      store_shared(address, values);
    }
    fence_async_proxy();
  }
  named_barrier_sync(kNamedBarrier, kStates<kOutputs> * kWarpgroupSize);
}

}  // namespace tilewright::gated_delta_rule::prefill
