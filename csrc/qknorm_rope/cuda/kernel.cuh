// QK-norm + RoPE in place, and the cache write, in one pass with no shared memory.
//
// A team of lanes, one for every 16 values of a head, takes some of one token's heads: all of q,
// all of k or all of v. It reads the weights and angles once, and then works through its heads with
// the next two in flight. A token's teams are neighbours and take its heads in turn, so a warp reads
// a contiguous run, and the angles come from memory once. A head's bits depend on nothing else.
#pragma once

#include "csrc/common/cuda/sync.cuh"
#include "csrc/qknorm_rope/cuda/cache.cuh"
#include "csrc/qknorm_rope/cuda/coefficients.cuh"

namespace tilewright::qknorm_rope {

#ifndef TW_DEPTH
#define TW_DEPTH 2
#endif
#ifndef TW_MINB
#define TW_MINB 5
#endif
constexpr int kMaxThreads = 128;
constexpr int kInFlight = TW_DEPTH;

__device__ __forceinline__ float team_sum(float value, int team_bits) {
#pragma unroll
  for (int bit = 0; bit < 5; ++bit) {
    if (bit < team_bits) value += __shfl_xor_sync(kAllLanes, value, 1 << bit);
  }
  return value;
}

// Every lane of the warp must call this.
__device__ __forceinline__ float inverse_rms(const Params& p, const Floats& x) {
  float even = 0.0f, odd = 0.0f;
#pragma unroll
  for (int i = 0; i < kValues; i += 2) {
    even = fmaf(x[i], x[i], even);
    odd = fmaf(x[i + 1], x[i + 1], odd);
  }
  return rsqrtf(fmaf(team_sum(even + odd, p.team_bits), p.inverse_head_dim, p.eps));
}

// The explicit roundings keep the compiler from fusing differently in different variants.
template <class T, class Share>
__device__ __forceinline__ void normalise_and_rotate(Floats& x, const Params& p, const Share& share,
                                                     float scale, const Floats& weights,
                                                     const Angles& angles) {
#pragma unroll
  for (int i = 0; i < kValues; ++i) x[i] = __fmul_rn(x[i] * scale, weights[i]);
  if (p.round_norm) widen<T>(x, narrow<T>(x));
#pragma unroll
  for (int pair = 0; pair < kPairs; ++pair) {
    if (!share.rotated(pair)) continue;
    const float first = x[Share::first(pair)], second = x[Share::second(pair)];
    x[Share::first(pair)] = fmaf(first, angles.cos[pair], -second * angles.sin[pair]);
    x[Share::second(pair)] = fmaf(second, angles.cos[pair], first * angles.sin[pair]);
  }
}

// The table is seldom in the L2. A position read this early may be stale, which costs only time.
template <class Share>
__device__ __forceinline__ void prefetch_angles(const Params& p, int token, const Share& share) {
  const int64_t position = read_index(p.positions, token);
  if (is_padding(p.positions, position) || !share.rotated(0)) return;
  const int64_t at = position * p.table.row_stride + share.column(0) * 2;
  prefetch_line(static_cast<const char*>(p.table.data) + at * (p.table.is_fp32 ? 4 : 2));
}

template <class T, class Share, bool kStores>
__global__ void __launch_bounds__(kMaxThreads, kStores || !Share::kVectorised ? 4 : TW_MINB)
    qknorm_rope_kernel(const __grid_constant__ Params p) {
  release_successor();
  const uint32_t team = blockIdx.x * (blockDim.x >> p.team_bits) + (threadIdx.x >> p.team_bits);
  const int token = min(team / p.teams_per_token, p.tokens - 1);
  const int place = team - token * p.teams_per_token;
  const int which = (place >= p.parts[kK].first_team) + (kStores && place >= p.parts[kV].first_team);
  const Part& part = p.parts[which];
  const int first_head = place - part.first_team, head_step = part.teams;
  const int end_head = place < p.teams_per_token ? part.heads : 0;
  const int64_t step = head_step * part.head_stride;
  uint16_t* row = part.data + token * part.token_stride + first_head * part.head_stride;
  const int lane = threadIdx.x & ((1 << p.team_bits) - 1);
  const Share share(p, lane);

  if (Share::kVectorised && blockIdx.x < p.early_blocks) {
    if (p.flags & 1) {
      for (int i = 0; i < p.rounds; ++i) {
        if (first_head + i * head_step < end_head && share.present(0)) prefetch_line(row + i * step + lane * kValues);
      }
    }
    if (p.flags & 2) prefetch_angles(p, token, share);
  }
  wait_for_predecessor();

  const Positions positions(p, token);
  const int64_t slot = kStores ? read_index(p.slots, token) : 0;
  Packed<kValues> ahead[kInFlight];
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    ahead[i] = share.load(row + i * step, part.stride, first_head + i * head_step < end_head);
  }
  Floats weights;
  Angles angles;
  const bool rotates = !kStores || which != kV;
  if (rotates) read_weights<T>(weights, p, part, share);
  const int end = positions.padded() ? 0 : end_head;
  if (rotates && end) read_angles<T>(angles, p, positions, share);
  const bool caches = kStores && which != kQ && !is_padding(p.slots, slot);
  const CacheRow<T> cache(p, part.cache, caches ? slot : -1);

  int head = first_head;
#pragma unroll 1
  for (int round = 0; round < p.rounds; round += kInFlight) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (round + i == p.rounds) break;
      Packed<kValues>& next = ahead[i];
      Floats x;
      widen<T>(x, next);
      Packed<kValues> result = next;
      next = share.load(row + kInFlight * step, part.stride, head + kInFlight * head_step < end);
      const float scale = inverse_rms(p, x);
      if (head < end) {
        if (rotates) {
          normalise_and_rotate<T>(x, p, share, scale, weights, angles);
          share.store(row, part.stride, result = narrow<T>(x));
        }
        if (caches) cache.write(share, head, result);
      }
      head += head_step, row += step;
    }
  }
}

template <class T, class Share>
Kernel<Params> configure(Params& p, Variant variant, int device) {
  p.teams_per_token = 0;
  for (Part& part : p.parts) {
    part.first_team = p.teams_per_token;
    part.teams = ceil_div(part.heads, p.rounds);
    p.teams_per_token += part.teams;
  }
  for (p.team_bits = 0; kValues << p.team_bits < p.head_dim;) ++p.team_bits;
  p.inverse_head_dim = 1.0f / p.head_dim;
  const int64_t lanes = int64_t{p.tokens} * p.teams_per_token << p.team_bits;
  return {variant.stores ? qknorm_rope_kernel<T, Share, true> : qknorm_rope_kernel<T, Share, false>,
          {(lanes + variant.threads - 1) / variant.threads, variant.threads},
          device};
}

template <class T>
Kernel<Params> select_kernel(Params& p, Variant variant, int device) {
  if (!variant.vectorised) return configure<T, StridedShare>(p, variant, device);
  if (p.is_neox) return configure<T, VectorShare<true>>(p, variant, device);
  return configure<T, VectorShare<false>>(p, variant, device);
}

}  // namespace tilewright::qknorm_rope
