// A consumer is a warpgroup that scores a few queries, 64 keys at a time. Keys are the rows of each
// MMA and heads its columns, so most of a sum over heads stays inside a thread.
//
// The order of the additions is the same for every key and query, wherever they lie.
#pragma once

#include "csrc/indexer/cuda/topk/schedule.cuh"

namespace tilewright::indexer::topk {

// NaN counts as minus infinity, and -0 as 0.
__device__ __forceinline__ RadixKey radix_key_of(float score) {
  const int bits = __float_as_int(fmaxf(score, -INFINITY));
  return bits < 0 ? -static_cast<RadixKey>(bits) : bits | 0x80000000u;
}

template <class C>
class Consumer {
  using Scale = typename C::Scale;
  using Products = Accumulator<C::kColumns, std::conditional_t<C::kIsFp8, float, int>>;

  // A whole number n up to 2^24, read as fp32 bits, is exactly n * 2^-149, which spares converting
  // int8 products. Weights times 2^95 stay finite, and keep every term and sum clear of underflow.
  static constexpr float kWeightGain = 0x1p95f, kScoreGain = 0x1p54f;
  static constexpr int kQueries = C::kConsumerQueries, kQueryQuads = C::kHeads / 8;
  static constexpr int kOwnQueries = kQueries / 2;  // whose sums end up in one lane

 public:
  struct Memory {
    alignas(16) float weights[C::kColumns];
    int largest[4];  // the bits of each warp's largest sum
  };

  __device__ Consumer(const TopKParams& p, typename C::Stage* stages, Memory& memory, int index)
      : p_(p), stages_(stages), memory_(memory), index_(index) {}

  __device__ void run(const Task& task) {
    const bool is_narrow = Schedule<C>::is_narrow(task.queries);
    const int first_query = is_narrow ? 0 : index_ * kQueries;
    const int skipped = is_narrow ? (index_ + kConsumers - done_ % kConsumers) % kConsumers : 0;
    typename C::Ring ring(stages_, {done_ + skipped});
    done_ += task.end - task.begin;
    if (first_query >= task.queries) {
#pragma unroll 1
      for (; ring.step < done_; ring.advance())
        ring.consumer_wait(), ring.stage().empty.arrive_as_warp();
    } else if (ring.step < done_) {
      load_queries(task.first_row + first_query, task.queries - first_query);
      const int query = first_query + lane_part() / 2 * kOwnQueries;
      score(ring, is_narrow ? kConsumers : 1, task.queries - query,
            p_.radix_keys + int64_t{task.first_row + query} * p_.pitch +
                (task.begin + skipped) * kStageKeys + own_key());
    }
  }

 private:
  // What a thread keeps of a stage: for each query, its part of the sums of two keys.
  struct Partial {
    float sums[kQueries][2];
    float scale;
    uint32_t presence;  // 0 if the key's page is not in the cache
  };

  // Among the 64 of an MMA, that whose sums end up in this lane.
  __device__ static int own_key() {
    return warp_index() % 4 * 16 + lane_part() % 2 * 8 + lane_row();
  }

  // Each thread brings one head of one query.
  __device__ void load_queries(int first_row, int count) {
    const int column = thread_in_group(), head = column % C::kHeads, query = column / C::kHeads;
    const int64_t token = p_.first_token + first_row + query;
    const auto offset = [&](const auto& tensor) {
      return token * tensor.strides[0] + head * tensor.strides[1];
    };
    const bool exists = query < count && head < p_.heads;
    const auto read = [&](const auto& tensor) {
      return exists ? float(__ldcg(static_cast<const Scale*>(tensor.data) + offset(tensor))) : 0.0f;
    };
    float weight = read(p_.head_weights);
    if constexpr (!C::kIsFp8) weight = weight * read(p_.q_scale) * kWeightGain;
    warpgroup_sync();  // every warp has done with the last queries
    copy_rows(C::queries_smem(index_).below(column - lane_index()),
              exists ? p_.q.data + offset(p_.q) : nullptr, p_.q);
    memory_.weights[column] = C::kHalves ? weight / 2 : weight;
    cp_async_wait_all();
    if constexpr (C::kHalves) warpgroup_sync(), add_linear_columns();
    fence_async_proxy();
    warpgroup_sync();
#pragma unroll
    for (int quad = 0; quad < C::kColumns / 8; ++quad)
      weights_[quad] = reinterpret_cast<const float2*>(memory_.weights)[4 * quad + lane_part()];
  }

  // relu(x) is x / 2 + |x| / 2. The first halves of all heads add up to one product, with the
  // weighted sum of the query's heads. That sum becomes four more columns, each of which holds four
  // more of its bits. The second halves then take one instruction each, where relu takes two.
  __device__ void add_linear_columns() const {
    constexpr int kPairs = kQueries / 2;  // of values, for each thread
    const int query = thread_in_group() / C::kHeads, byte = thread_in_group() % C::kHeads * kQueries;
    const SmemTile smem = C::queries_smem(index_);
    const auto pairs_of = [&](SmemTile rows, int row) {
      return static_cast<__nv_fp8x2_e4m3*>(
          __cvta_shared_to_generic(rows.vector(row, byte / 16) + byte % 16));
    };
    float2 sums[kPairs] = {};
#pragma unroll 2
    for (int first = query * C::kHeads; first < (query + 1) * C::kHeads; first += 8) {
      unrolled<8>([&](int row) {
        const float weight = memory_.weights[first + row];
        unrolled<kPairs>([&](int i) {
          const float2 codes = float2(pairs_of(smem.below(first), row)[i]);
          sums[i] = {fmaf(codes.x, weight, sums[i].x), fmaf(codes.y, weight, sums[i].y)};
        });
      });
    }
    float own = 0x1p-100f;
    for (const float2 sum : sums) own = fmaxf(own, fmaxf(fabsf(sum.x), fabsf(sum.y)));
    const int warp = warp_index() % 4, of_warp = __reduce_max_sync(kAllLanes, __float_as_int(own));
    if (lane_index() == 0) memory_.largest[warp] = of_warp;
    warpgroup_sync();
    // The unit is a power of two, of which the query's largest sum is from 128 to 256.
    const int largest = max(of_warp, memory_.largest[warp ^ (C::kHeads / kWarpSize - 1)]);
    const int exponent = (largest & 0x7f800000) - (7 << 23);
    float unit = __int_as_float(exponent), gain = __int_as_float(0x7f000000 - exponent);
#pragma unroll
    for (int part = 0; part < 4; ++part, unit /= 16, gain *= 16) {
      const int column = kHeadColumns + query / 2 * 8 + 2 * part + query % 2;
      unrolled<kPairs>([&](int i) {
        const __nv_fp8x2_e4m3 codes(float2{sums[i].x * gain, sums[i].y * gain});
        pairs_of(smem, column)[i] = codes;
        sums[i].x -= float2(codes).x * unit, sums[i].y -= float2(codes).y * unit;
      });
      if (byte == 0) memory_.weights[column] = unit;
    }
  }

  // Takes every `step`-th stage. Under each MMA go the wait for the next stage, and the last one's
  // store. The wait's loop also keeps the compiler from moving that store among the MMA's parts.
  __device__ void score(typename C::Ring ring, int step, int own_queries, RadixKey* target) const {
    const int own_bit = own_key() / max(p_.keys_in_copy, 1), key = unhoisted(own_key());
    const int word = unhoisted(own_bit / kWarpSize), mask = unhoisted(1 << own_bit % kWarpSize);
    const int keys_apart = unhoisted(step * kStageKeys);
    Partial last = {};
    int queries_in_last = 0;
    own_queries = unhoisted(own_queries), target -= keys_apart;
    ring.consumer_wait();
#pragma unroll 1
    do {
      auto& stage = ring.stage();
      Products products;
      warpgroup_arrive();
      wgmma_tiles<typename C::Code>(products, columns_of(C::keys_smem(ring.index())),
                                    columns_of(C::queries_smem(index_)), false);
      warpgroup_commit_batch();
      ring.advance(step);
      if (ring.step < done_) ring.consumer_wait();
      store(last, queries_in_last, target);
      queries_in_last = own_queries, target += keys_apart;
      last.scale = float(stage.scales[key]) * (C::kIsFp8 ? 1 : kScoreGain);
      last.presence = stage.present[word] & mask;
      warpgroup_wait();
      products.fence_operand();
      __syncwarp();
      if (lane_index() < step) stage.empty.arrive();  // also for the consumers that skip it
      add_heads(last, products);
    } while (ring.step < done_);
    store(last, own_queries, target);
  }

  __device__ static float rectified(int product) { return __int_as_float(max(product, 0)); }
  __device__ static float rectified(float product) {
    return C::kHalves ? fabsf(product) : fmaxf(product, 0);
  }

  __device__ void add_heads(Partial& partial, const Products& products) const {
    unrolled<2 * kQueries>([&](int i) {
      const int query = i / 2, row = i % 2;
      const auto weight = [&](int quad, int j) { return j ? weights_[quad].y : weights_[quad].x; };
      float sum = 0;
      if constexpr (C::kHalves) {
        const int quad = kHeadColumns / 8 + query / 2;
        sum = __fmul_rn(products[4 * quad + 2 * row + query % 2], weight(quad, query % 2));
      }
      unrolled<2 * kQueryQuads>([&](int j) {
        const int quad = query * kQueryQuads + j / 2;
        const float term = rectified(products[4 * quad + 2 * row + j % 2]);
        sum = __fmaf_ieee_rn(term, weight(quad, j % 2), sum);  // no flag flushes `term`
      });
      partial.sums[query][row] = sum;
    });
  }

  __device__ void store(const Partial& partial, int own_queries, RadixKey* target) const {
    float of_own_key[kQueries];
    unrolled<kQueries>(
        [&](int i) { of_own_key[i] = add_across(1, partial.sums[i][0], partial.sums[i][1]); });
    unrolled<kOwnQueries>([&](int i) {
      const float sum = add_across(2, of_own_key[i], of_own_key[kOwnQueries + i]);
      const RadixKey radix_key = partial.presence ? radix_key_of(sum * partial.scale) : kNoKey;
      if (i < own_queries) target[i * p_.pitch] = radix_key;
    });
  }

  // Of two lanes that differ in `bit`, the lower gets the sum of their `low`, and the upper that of
  // their `high`.
  __device__ static float add_across(int bit, float low, float high) {
    const bool is_upper = threadIdx.x & bit;
    return (is_upper ? high : low) + __shfl_xor_sync(kAllLanes, is_upper ? low : high, bit);
  }

  const TopKParams& p_;
  typename C::Stage* const stages_;
  Memory& memory_;
  const int index_;
  uint32_t done_ = 0;  // stages, of all tasks so far
  float2 weights_[C::kColumns / 8];
};

}  // namespace tilewright::indexer::topk
