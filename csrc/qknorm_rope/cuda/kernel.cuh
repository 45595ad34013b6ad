// QK-norm + RoPE in place, and the cache write, in one pass with no shared memory.
//
// A lane group, one for every 16 values of a head, takes some of one token's heads: all of q, all
// of k or all of v. It reads the weights and angles once, and then works through its heads with the
// next one in flight. A token's lane groups are neighbours and take its heads in turn, so a warp
// reads a contiguous run, and the angles come from memory once. A head's bits depend on nothing
// else.
#pragma once

#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/qknorm_rope/cuda/cache.cuh"
#include "csrc/qknorm_rope/cuda/coefficients.cuh"

namespace tilewright::qknorm_rope {

constexpr int kThreads = 64;

__device__ __forceinline__ float group_sum(float value, int group_bits) {
#pragma unroll
  for (int bit = 0; bit < 5; ++bit) {
    if (bit < group_bits) value += __shfl_xor_sync(kAllLanes, value, 1 << bit);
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
  return rsqrtf(fmaf(group_sum(even + odd, p.group_bits), p.inverse_head_dim, p.eps));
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

// The heads that a lane group takes: `head`, `head + step` and so on, below `end`.
template <bool kStores>
struct LaneGroup {
  int token, which, head, step, end;

  __device__ explicit LaneGroup(const Params& p) {
    const uint32_t group = blockIdx.x * (kThreads >> p.group_bits) + (threadIdx.x >> p.group_bits);
    token = min(group / p.groups_per_token, p.tokens - 1);
    const int place = group - token * p.groups_per_token;
    which = (place >= p.parts[kK].first_group) + (kStores && place >= p.parts[kV].first_group);
    head = place - p.parts[which].first_group;
    step = p.parts[which].groups;
    end = place < p.groups_per_token ? p.parts[which].heads : 0;
  }
};

template <class T, class Share, class Positions, bool kStores>
__global__ void __launch_bounds__(
    kThreads, (Share::kVectorised && Positions::kUniform ? (kStores ? 640 : 768) : 512) / kThreads)
    qknorm_rope_kernel(const __grid_constant__ Params p) {
  pdl_launch_dependents();
  const LaneGroup<kStores> group(p);
  const Part& part = p.parts[group.which];
  const Share share(p, threadIdx.x & ((1 << p.group_bits) - 1));
  const bool rotates = !kStores || group.which != kV;
  const int64_t step = group.step * part.head_stride;
  uint16_t* row = part.data + group.token * part.token_stride + group.head * part.head_stride;

  // The kernel ahead may still write the positions, so this is a guess, to be checked below.
  Positions positions(p, group.token);
  if constexpr (Share::kVectorised) {
#pragma unroll 1
    for (int i = 0; i < p.rounds && group.head + i * group.step < group.end; ++i)
      share.prefetch(row + i * step);
    prefetch_angles(p, positions, share);
  }
  pdl_wait();

  Packed<kValues> next = share.load(row, part.stride, group.head < group.end);
  const Positions actual(p, group.token);
  const int64_t slot = kStores ? read_index(p.slots, group.token) : 0;
  Floats weights;
  Angles angles;
  for (;; positions = actual) {
    if (rotates && !positions.padded(p)) read_angles<T>(angles, p, positions, share);
    if (rotates) read_weights<T>(weights, p, part, share);
    if (positions == actual) break;
  }
  const int end = positions.padded(p) ? 0 : group.end;
  const bool caches = kStores && group.which != kQ && !is_padding(p.slots, slot);
  const CacheRow<T> cache(p, part.cache, caches ? slot : -1);

  int head = group.head, rounds = p.rounds;
#pragma unroll 1
  do {
    Packed<kValues> values = next;
    Floats x;
    widen<T>(x, values);
    next = share.load(row + step, part.stride, head + group.step < end);
    const float scale = inverse_rms(p, x);
    if (head < end && rotates) {
      normalise_and_rotate<T>(x, p, share, part.weight ? scale : 1.0f, weights, angles);
      values = narrow<T>(x);
      share.store(row, part.stride, values);
    }
    if (head < end && caches) cache.write(share, head, values);
    head += group.step, row += step;
  } while (--rounds);
}

template <class T, class Share, class Positions>
Kernel<Params>::Function function_for(Variant variant) {
  return variant.stores ? qknorm_rope_kernel<T, Share, Positions, true>
                        : qknorm_rope_kernel<T, Share, Positions, false>;
}

template <class T, class Share>
Kernel<Params> configure(Params& p, Variant variant) {
  p.groups_per_token = 0;
  for (Part& part : p.parts) {
    part.first_group = p.groups_per_token;
    part.groups = ceil_div(part.heads, p.rounds);
    p.groups_per_token += part.groups;
  }
  for (p.group_bits = 0; kValues << p.group_bits < p.head_dim;) ++p.group_bits;
  p.inverse_head_dim = 1.0f / p.head_dim;
  const int64_t lanes = int64_t{p.tokens} * p.groups_per_token << p.group_bits;
  return {p.sections.deciding_rows ? function_for<T, Share, ThreePositions>(variant)
                                   : function_for<T, Share, OnePosition>(variant),
          {(lanes + kThreads - 1) / kThreads, kThreads}};
}

template <class T>
Kernel<Params> select_kernel(Params& p, Variant variant) {
  if (!variant.vectorised) return configure<T, StridedShare>(p, variant);
  if (p.is_neox) return configure<T, VectorShare<true>>(p, variant);
  return configure<T, VectorShare<false>>(p, variant);
}

}  // namespace tilewright::qknorm_rope
