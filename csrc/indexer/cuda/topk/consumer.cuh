// A consumer is a warpgroup that scores a few queries, 64 keys at a time. Keys are the rows of each
// MMA and heads its columns, so most of a sum over heads stays inside a thread.
#pragma once

#include "csrc/common/cuda/ptx/wgmma.cuh"
#include "csrc/indexer/cuda/topk/tile.cuh"

namespace tilewright::indexer::topk {

// NaN counts as minus infinity, and -0 as 0.
__device__ __forceinline__ RadixKey radix_key_of(float score) {
  const int bits = __float_as_int(fmaxf(score, -INFINITY));
  return bits < 0 ? -static_cast<RadixKey>(bits) : bits | 0x80000000u;
}

template <class C>
class Consumer {
  // A whole number n up to 2^24, read as fp32 bits, is exactly n * 2^-149, which spares converting
  // each product. Weights times 2^95 stay finite, and keep every term and sum clear of underflow.
  static constexpr float kWeightGain = 0x1p95f, kScoreGain = 0x1p54f;
  static constexpr int kQuads = kConsumerColumns / 8, kQueryQuads = C::kHeads / 8;
  static constexpr int kOwnQueries = C::kConsumerQueries / 2;  // whose sums end up in one lane

 public:
  __device__ Consumer(const Tile<C>& tile, Stage* stages, int index)
      : p_(tile.p), tile_(tile), stages_(stages), index_(index) {}

  // Each thread brings one head of one query.
  __device__ void load_queries(float (&weights)[kConsumerColumns]) const {
    const int column = thread_in_group(), head = column % C::kHeads;
    const int query = first_query() + column / C::kHeads;
    const auto place = [&](const auto& tensor) {
      return tensor.data + tile_.token(query) * tensor.strides[0] + head * tensor.strides[1];
    };
    const bool exists = query < tile_.queries() && head < p_.heads;
    const auto read = [&](const auto& tensor) {
      return exists ? widen(__ldcg(place(tensor))) : 0.0f;
    };
    copy_rows(queries_smem(index_).below(column - lane_index()), exists ? place(p_.q) : nullptr,
              p_.q);
    cp_async_commit();
    weights[column] = read(p_.head_weights) * read(p_.q_scale) * kWeightGain;
  }

  __device__ void run(const float (&weights)[kConsumerColumns]) {
    cp_async_wait<0>();
    fence_async_proxy();
    warpgroup_sync();
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad)
      weights_[quad] = reinterpret_cast<const float2*>(weights)[4 * quad + lane_part()];
    Pipeline<StaticState<kStages>, Stage> at(stages_);
    tile_.for_each_run([&](const Run& run) {
      const bool takes_part =
          run.last_query >= first_query() && run.first_query < first_query() + C::kConsumerQueries;
      const int query = first_query() + lane_part() / 2 * kOwnQueries;
      bool wanted[kOwnQueries];
#pragma unroll
      for (int i = 0; i < kOwnQueries; ++i)
        wanted[i] = run.first_query <= query + i && query + i <= run.last_query;
      RadixKey* radix_keys = p_.radix_keys + int64_t{tile_.first_row + query} * p_.plan.pitch +
                             run.begin * kStageKeys + own_key();
#pragma unroll 1
      for (int left = run.end - run.begin; left > 0;
           --left, at.advance(), radix_keys += kStageKeys) {
        Stage& stage = at.stage();
        at.consumer_wait();
        if (takes_part) {
          score(stage, keys_smem(at.index()), radix_keys, wanted);
        } else {
          stage.empty.arrive();
        }
      }
    });
  }

 private:
  using Run = typename Tile<C>::Run;

  __device__ int first_query() const { return index_ * C::kConsumerQueries; }

  // Among the 64 of an MMA, that whose sums end up in this lane.
  __device__ static int own_key() {
    return warp_index() % 4 * 16 + lane_part() % 2 * 8 + lane_row();
  }

  __device__ void score(Stage& stage, SmemTile keys, RadixKey* radix_keys,
                        const bool (&wanted)[kOwnQueries]) const {
#pragma unroll
    for (int first = 0; first < kStageKeys; first += 64) {
      Accumulator<128, int> acc;
      warpgroup_arrive();
      wgmma_tiles<int8_t>(acc, columns_of(keys.below(first)), columns_of(queries_smem(index_)),
                          false);
      warpgroup_commit_batch();
      const KeyNote note = stage.notes[first + own_key()];
      warpgroup_wait();
      acc.fence_operand();
      if (first + 64 == kStageKeys) stage.empty.arrive();

      float sums[kOwnQueries];
      add_heads(sums, acc);
#pragma unroll
      for (int i = 0; i < kOwnQueries; ++i) {
        const RadixKey radix_key =
            radix_key_of(sums[i] * (widen(note.scale) * kScoreGain)) & note.presence;
        if (wanted[i]) radix_keys[i * p_.plan.pitch + first] = radix_key;
      }
    }
  }

  // The order of the additions is the same for every key and query.
  __device__ void add_heads(float (&sums)[kOwnQueries], const Accumulator<128, int>& acc) const {
    float of_own_key[C::kConsumerQueries];
#pragma unroll
    for (int query = 0; query < C::kConsumerQueries; ++query) {
      float rows[2] = {};
#pragma unroll
      for (int quad = query * kQueryQuads; quad < (query + 1) * kQueryQuads; ++quad) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float term = __int_as_float(max(acc[4 * quad + i], 0));
          const float weight = i % 2 ? weights_[quad].y : weights_[quad].x;
          rows[i / 2] = __fmaf_ieee_rn(term, weight, rows[i / 2]);  // no flag flushes `term`
        }
      }
      of_own_key[query] = add_across(1, rows[0], rows[1]);
    }
#pragma unroll
    for (int i = 0; i < kOwnQueries; ++i)
      sums[i] = add_across(2, of_own_key[i], of_own_key[kOwnQueries + i]);
  }

  // Of two lanes that differ in `bit`, the lower gets the sum of their `low`, and the upper that of
  // their `high`.
  __device__ static float add_across(int bit, float low, float high) {
    const bool is_upper = threadIdx.x & bit;
    return (is_upper ? high : low) + __shfl_xor_sync(kAllLanes, is_upper ? low : high, bit);
  }

  const TopKParams& p_;
  const Tile<C>& tile_;
  Stage* const stages_;
  const int index_;
  float2 weights_[kQuads];
};

}  // namespace tilewright::indexer::topk
