// A consumer's queries and their weights in shared memory. The next task's are on their way while
// one is scored.
#pragma once

#include "csrc/indexer/cuda/topk/stage.cuh"

namespace tilewright::indexer::topk {

// A whole number n up to 2^24, read as fp32 bits, is exactly n * 2^-149, which spares converting
// int8 products. Weights times 2^95 stay finite, and keep every term and sum clear of underflow.
constexpr float kWeightGain = 0x1p95f, kScoreGain = 0x1p54f;

template <class C>
class Queries {
  using Scale = typename C::Scale;

 public:
  struct Memory {
    alignas(16) float weights[C::kColumns];
    alignas(16) int largest[C::kConsumerQueries][4];  // the bits of each warp's largest sum
  };

  // Of the head that this thread brings.
  struct Weight {
    Scale weight, scale;
  };

  __device__ Queries(const TopKParams& p, Memory& memory, int consumer)
      : p_(p), memory_(memory), consumer_(consumer) {}

  __device__ SmemTile smem(int buffer) const { return C::queries_smem(consumer_, buffer); }
  __device__ const float* weights() const { return memory_.weights; }

  // For a warpgroup. Asks the L2 for one query, which is safe ahead of `pdl_wait`.
  __device__ static void prefetch(const TopKParams& p, int row) {
    const int head = thread_in_group();
    if (row >= p.rows || head >= p.heads) return;
    prefetch_line(entry<int8_t>(p.q, p.first_token + row, head));
    prefetch_line(entry<Scale>(p.head_weights, p.first_token + row, head));
    if (!C::kIsFp8) prefetch_line(entry<Scale>(p.q_scale, p.first_token + row, head));
  }

  // Starts to load up to `count` queries, one head for each thread. Waits for those before them.
  __device__ Weight start(int buffer, int first_row, int count) const {
    const int column = unhoisted(threadIdx.x) & (kWarpgroupSize - 1), head = column % C::kHeads;
    const int query = uniform(column / C::kHeads);
    Weight own = {};
    warpgroup_sync();  // every warp has done with the buffer
    if (query < count) {
      const int64_t token = p_.first_token + first_row + query;
      const auto read = [&](const auto& tensor) {
        return __ldcg(entry<Scale>(tensor, token, head));
      };
      if (head < p_.heads) own = {read(p_.head_weights), C::kIsFp8 ? Scale{} : read(p_.q_scale)};
      copy_rows(smem(buffer).below(C::kLinearColumns + column - lane_index()),
                head < p_.heads ? entry<int8_t>(p_.q, token, head) : nullptr, p_.q);
    }
    cp_async_commit();
    cp_async_wait<1>();
    return own;
  }

  // Readies the queries of the last `start` but one for the tensor cores.
  __device__ void finish(int buffer, Weight own, int count) const {
    memory_.weights[C::kLinearColumns + thread_in_group()] =
        float(own.weight) * (C::kIsFp8 ? 0.5f : float(own.scale) * kWeightGain);
    if constexpr (C::kIsFp8) {
      const uint32_t thread = unhoisted(threadIdx.x);
      warpgroup_sync();
#pragma unroll 1
      for (int query = 0; query < min(count, C::kConsumerQueries); ++query)
        write_linear_columns(smem(buffer), query, add_heads(smem(buffer), query, thread), thread);
    }
    fence_async_proxy();
    warpgroup_sync();
  }

 private:
  template <class Value, class View>
  __device__ static const Value* entry(const View& view, int64_t token, int head) {
    return static_cast<const Value*>(view.data) + token * view.strides[0] + head * view.strides[1];
  }

  // relu(x) is x / 2 + |x| / 2. The first halves of all heads add up to one product, with the
  // weighted sum of the query's heads. The second then take one instruction each, and relu two.
  //
  // Each pair of that sum's values has two lanes, 16 apart, which take half of the heads each.
  __device__ float2 add_heads(SmemTile smem, int query, uint32_t thread) const {
    const int first = C::kLinearColumns + query * C::kHeads, half = lane_index(thread) / 16 * 4;
    float2 sum = {};
#pragma unroll 4
    for (int eight = first; eight < first + C::kHeads; eight += 8) {
      const float4 four = *reinterpret_cast<const float4*>(memory_.weights + eight + half);
      const float weights[] = {four.x, four.y, four.z, four.w};
      unrolled<4>([&](int i) {
        const float2 codes = float2(own_pair(smem.below(eight), half + i, thread));
        sum = {fmaf(codes.x, weights[i], sum.x), fmaf(codes.y, weights[i], sum.y)};
      });
    }
    return {sum.x + __shfl_xor_sync(kAllLanes, sum.x, 16),
            sum.y + __shfl_xor_sync(kAllLanes, sum.y, 16)};
  }

  // Four columns hold the sum, each four more of its bits. In an MMA's result, each of a key's four
  // lanes then has one of them.
  __device__ void write_linear_columns(SmemTile smem, int query, float2 sum,
                                       uint32_t thread) const {
    const float own = fmaxf(fmaxf(fabsf(sum.x), fabsf(sum.y)), 0x1p-100f);
    const int of_warp = __reduce_max_sync(kAllLanes, __float_as_int(own));
    int (&largest)[4] = memory_.largest[query];
    if (lane_index() == 0) largest[warp_index() % 4] = of_warp;
    warpgroup_sync();
    // The unit is a power of two, of which the largest value has from 128 to 256.
    const int bits = max(max(largest[0], largest[1]), max(largest[2], largest[3]));
    const int exponent = (bits & 0x7f800000) - (7 << 23);
    float unit = __int_as_float(exponent), gain = __int_as_float(0x7f000000 - exponent);
    unrolled<4>([&](int part) {
      const int column = 2 * part + query % 2;
      const __nv_fp8x2_e4m3 codes(float2{sum.x * gain, sum.y * gain});
      if (lane_index() < 16) own_pair(smem.below(query / 2 * 8), column, thread) = codes;
      if (thread_in_group() == 0) memory_.weights[query / 2 * 8 + column] = unit;
      sum = {fmaf(float2(codes).x, -unit, sum.x), fmaf(float2(codes).y, -unit, sum.y)};
      unit /= 16, gain *= 16;
    });
  }

  __device__ static __nv_fp8x2_e4m3& own_pair(SmemTile smem, int row, uint32_t thread) {
    const uint32_t byte = (thread & 96) + thread % 16 * 2;
    return *static_cast<__nv_fp8x2_e4m3*>(
        __cvta_shared_to_generic(smem.vector(row, byte / 16) + byte % 16));
  }

  const TopKParams& p_;
  Memory& memory_;
  const int consumer_;
};

}  // namespace tilewright::indexer::topk
