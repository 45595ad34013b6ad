// A consumer is a warpgroup that scores a few queries, 64 keys at a time. Keys are the rows of each
// MMA and heads its columns, so most of a sum over heads stays inside a thread.
//
// The order of the additions is the same for every key and query, wherever they lie.
#pragma once

#include "csrc/indexer/cuda/topk/queries.cuh"
#include "csrc/indexer/cuda/topk/schedule.cuh"

namespace tilewright::indexer::topk {

// NaN counts as minus infinity, and -0 as 0.
__device__ __forceinline__ RadixKey radix_key_of(float score) {
  const int bits = __float_as_int(fmaxf(score, -INFINITY));
  return bits < 0 ? -static_cast<RadixKey>(bits) : bits | 0x80000000u;
}

// With no branch, after which the compiler would not trust a warp to stay together.
__device__ __forceinline__ void store_word(uint32_t* target, uint32_t word, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b32 [%0], %1; }" ::"l"(target),
               "r"(word), "r"(int{wanted}));
}

template <class C>
class Consumer {
  using Products = Accumulator<C::kColumns, std::conditional_t<C::kIsFp8, float, int>>;

  static constexpr int kQueries = C::kConsumerQueries, kQueryQuads = C::kHeads / 8;
  static constexpr int kOwnQueries = kQueries / 2;  // whose sums end up in one lane
  static constexpr int kCaughtUp = kConsumers + 2;  // a named barrier beyond `warpgroup_sync`'s

 public:
  __device__ Consumer(const TopKParams& p, typename C::Stage* stages,
                      typename Queries<C>::Memory& memory, int index)
      : p_(p), stages_(stages), queries_(p, memory, index), index_(index) {}

  __device__ void run(Schedule<C>& schedule) {
    Task task = {};
    typename Queries<C>::Weight weight = {};
#pragma unroll 1
    do {
      const Task next = schedule.next();
      const int first = first_query(next);
      const auto next_weight =
          queries_.start(buffer_ ^ 1, next.first_row + first, next.queries - first);
      if (task) run(task, weight);
      task = next, weight = next_weight, buffer_ ^= 1;
    } while (task);
  }

 private:
  // What a thread keeps of a stage: for each query, its part of the sums of two keys.
  struct Partial {
    float sums[kQueries][2];
    float scale;
    uint32_t presence;  // 0 if the key's page is not in the cache
  };

  // Where a thread's next radix keys go.
  struct Target {
    RadixKey* place;  // for its first query
    int queries;      // from that one on
    int visible;      // to that one, from the thread's key on
  };

  // Among the 64 of an MMA, that whose sums end up in this lane.
  __device__ static int own_key() {
    return warp_index() % 4 * 16 + lane_part() % 2 * 8 + lane_row();
  }

  __device__ int first_query(const Task& task) const {
    return Schedule<C>::is_narrow(task.queries) ? 0 : index_ * kQueries;
  }

  __device__ void run(const Task& task, typename Queries<C>::Weight weight) {
    const bool is_narrow = Schedule<C>::is_narrow(task.queries);
    // In narrow tasks the consumers drift apart, and a phase's parity would hide another's lag.
    if (was_narrow_ && !is_narrow) named_barrier_sync(kCaughtUp, kConsumers * kWarpgroupSize);
    was_narrow_ = is_narrow;
    const int count = task.queries - first_query(task), step = is_narrow ? kConsumers : 1;
    const int skipped = is_narrow ? (index_ + kConsumers - done_ % kConsumers) % kConsumers : 0;
    typename C::Ring ring(stages_, {done_ + skipped});
    done_ += task.end - task.begin;
    if (count <= 0) {
#pragma unroll 1
      for (; ring.step < done_; ring.advance()) ring.consumer_wait(), ring.stage().empty.arrive();
    }
    if (ring.step >= done_) return;
    queries_.finish(buffer_, weight, count);
    const int query = first_query(task) + lane_part() / 2 * kOwnQueries;
    const int key = (task.begin + skipped) * kStageKeys + own_key(), queries = task.queries - query;
    const Target target = {
        p_.radix_keys + int64_t{task.first_row + query} * p_.pitch + place_of(key), queries,
        task.length - queries + 1 - key};
    count <= kQueries / 2 ? score<kQueries / 2>(ring, step, target)
                          : score<kQueries>(ring, step, target);
  }

  // Takes every `step`-th stage. Under each MMA go the wait for the next stage, and the last one's
  // store. The wait's loop also keeps the compiler from moving that store among the MMA's parts.
  template <int kCount>
  __device__ void score(typename C::Ring ring, int step, Target target) const {
    constexpr int kColumns = C::kLinearColumns + kCount * C::kHeads;
    float2 weights[kColumns / 8];
    unrolled<kColumns / 8>([&](int quad) {
      weights[quad] = reinterpret_cast<const float2*>(queries_.weights())[4 * quad + lane_part()];
    });
    const int key = unhoisted(own_key()), own_bit = key >> (31 - __clz(max(p_.keys_in_copy, 1)));
    const int word = unhoisted(own_bit / kWarpSize), mask = unhoisted(1 << own_bit % kWarpSize);
    const int queries = target.queries;
    target = {target.place - step * kStageKeys, 0,
              target.visible + step * kStageKeys};  // no last stage yet
    Partial last = {};
    ring.consumer_wait();
#pragma unroll 1
    do {
      auto& stage = ring.stage();
      Products products;
      warpgroup_arrive();
      wgmma_tiles<typename C::Code, kColumns>(products, columns_of(C::keys_smem(ring.index())),
                                              columns_of(queries_.smem(buffer_)), false);
      warpgroup_commit_batch();
      ring.advance(step);
      if (ring.step < done_) ring.consumer_wait();
      store(last, target);
      target = {target.place + step * kStageKeys, queries, target.visible - step * kStageKeys};
      last.scale = float(stage.scales[key]) * (C::kIsFp8 ? 1 : kScoreGain);
      last.presence = stage.present[word] & mask;
      warpgroup_wait();
      products.template fence_operand<kColumns>();
      stage.empty.arrive(step);  // also for the consumers that skip it
      unrolled<2 * kCount>(
          [&](int i) { last.sums[i / 2][i % 2] = add_heads(products, weights, i / 2, i % 2); });
    } while (ring.step < done_);
    store(last, target);
  }

  // What a product's weight multiplies. topk/queries.cuh explains both.
  __device__ static float term_of(int product) { return __int_as_float(max(product, 0)); }
  __device__ static float term_of(float product) { return fabsf(product); }

  __device__ static float add_heads(const Products& products, const float2* weights, int query,
                                    int row) {
    const auto product = [&](int quad, int j) { return products[4 * quad + 2 * row + j]; };
    const auto weight = [&](int quad, int j) { return j ? weights[quad].y : weights[quad].x; };
    float sum = 0;
    if constexpr (C::kIsFp8)
      sum = __fmul_rn(product(query / 2, query % 2), weight(query / 2, query % 2));
    unrolled<2 * kQueryQuads>([&](int i) {
      const int quad = C::kLinearColumns / 8 + query * kQueryQuads + i / 2;
      // No flag makes this flush a subnormal term.
      sum = __fmaf_ieee_rn(term_of(product(quad, i % 2)), weight(quad, i % 2), sum);
    });
    return sum;
  }

  __device__ void store(const Partial& partial, const Target& target) const {
    float of_own_key[kQueries];
    unrolled<kQueries>(
        [&](int i) { of_own_key[i] = add_across(1, partial.sums[i][0], partial.sums[i][1]); });
    unrolled<kOwnQueries>([&](int i) {
      const float sum = add_across(2, of_own_key[i], of_own_key[kOwnQueries + i]);
      const bool exists = partial.presence && target.visible + i > 0;
      const RadixKey radix_key = exists ? radix_key_of(sum * partial.scale) : kNoKey;
      store_word(target.place + i * p_.pitch, radix_key, i < target.queries);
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
  const Queries<C> queries_;
  const int index_;
  int buffer_ = 0;  // that has this task's queries
  bool was_narrow_ = false;
  uint32_t done_ = 0;  // stages, of all tasks so far
};

}  // namespace tilewright::indexer::topk
