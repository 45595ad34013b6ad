// A consumer adds the parts of some tokens' sums in order, and finishes their keys, and in int8
// their head weights.
//
// This comes before the block's queries, and borrows their pipeline for the consumers' sums and the
// keys' Hadamard matrix.
#pragma once

#include "csrc/common/cuda/ptx/ld_st.cuh"
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/indexer/cuda/prolog/head.cuh"
#include "csrc/indexer/cuda/prolog/moments.cuh"
#include "csrc/indexer/cuda/prolog/rows.cuh"

namespace tilewright::indexer {

struct KeyBarriers {
  Mbarrier sums_full[kConsumers], hadamard_full;
  Mbarrier finished;  // the pipeline is given back

  __device__ void init() {
    unrolled<kConsumers>([&](int i) { sums_full[i].init(1); });
    hadamard_full.init(1), finished.init(kConsumers * kWarpgroupSize);
  }
};

// A token's sums over one part, in the order that project.cu stores them.
using SumRow = float4[kSumColumns / 4];

constexpr int kPartialSmemRows = kConsumers * kSumRows * sizeof(SumRow) / SmemTile::kRowBytes;
constexpr int kKeySmemRows = kPartialSmemRows + 2 * kHeadDim;

__device__ __forceinline__ SmemTile key_hadamard() { return smem_base().below(kPartialSmemRows); }

class LayerNorm {
 public:
  __device__ explicit LayerNorm(const float* factors) {
    const auto* pairs = reinterpret_cast<const float2*>(factors) + lane_part();
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      gamma_[quad] = pairs[4 * quad], beta_[quad] = pairs[4 * quad + kHeadDim / 2];
    }
  }

  // Fills one of this thread's rows of `head`.
  template <class T>
  __device__ void apply(const SumRow& sums, float eps, Head<T>& head, int half) const {
    float4 x[Moments::kBlocks];
#pragma unroll
    for (int b = 0; b < Moments::kBlocks; ++b) {
      x[b] = sums[4 * b + lane_part()];
      if constexpr (!kIsInt8<T>) round_to_bf16(&x[b].x), round_to_bf16(&x[b].z);
    }
    const Moments moments([&](int b) { return x[b]; }, eps);
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const float4& four = x[quad / 2];
      const float2 two = quad % 2 ? float2{four.z, four.w} : float2{four.x, four.y};
      head.pair(half, quad)[0] = moments.normalised(two.x, gamma_[quad].x, beta_[quad].x);
      head.pair(half, quad)[1] = moments.normalised(two.y, gamma_[quad].y, beta_[quad].y);
    }
  }

 private:
  static constexpr int kQuads = kHeadDim / 8;

  float2 gamma_[kQuads], beta_[kQuads];
};

template <class T, bool kNeox>
class KeyConsumer {
 public:
  __device__ KeyConsumer(const EncodeParams& p, KeyBarriers& barriers, int consumer)
      : p_(p),
        full_(barriers.sums_full[consumer]),
        hadamard_full_(barriers.hadamard_full),
        address_(smem_base().address + consumer * kSumRows * sizeof(SumRow)) {}

  // It is the `index`-th of the consumers that finish keys.
  __device__ void run(int index) const {
    const int end = min((index + 1) * p_.share, p_.tokens);
#pragma unroll 1
    for (int first = index * p_.share, pass = 0; first < end; first += p_.batch, ++pass) {
      finish(first, min(p_.batch, end - first), pass);
    }
    if (p_.mixes_keys) hadamard_full_.wait(0);  // before the pipeline is filled
  }

 private:
  __device__ void finish(int first, int tokens, int pass) const {
    // Rows past the tokens repeat the last.
    const int rows[] = {min(m_tile_row(0), tokens - 1), min(m_tile_row(1), tokens - 1)};
    const int own_half = lane_part() % 2;
    const LayerNorm norm(p_.layer_norm);
    const Position<T> positions[] = {{p_.rope, first + rows[0]}, {p_.rope, first + rows[1]}};
    const int angle_rows[] = {positions[0].row(p_.rope), positions[1].row(p_.rope)};
    const int slot = live_slot(p_.cache, first + (own_half ? rows[1] : rows[0]),
                               own_half ? angle_rows[1] : angle_rows[0]);
    const auto angles = load_angles<T, kNeox>(p_.rope, angle_rows);
    load_sums(first, tokens, pass);
    if (p_.parts > 1) add_parts(tokens);

    Head<T> key;
#pragma unroll
    for (int half = 0; half < 2; ++half) norm.apply(sums(rows[half]), p_.eps, key, half);
    if constexpr (kIsInt8<T>) key.template round<0, kRope>();
    key.rotate(angles);
    if (p_.mixes_keys) {
      hadamard_full_.wait(0);
      Accumulator<kHeadDim> mixed;
      key.begin_mix(mixed, {uint32_t(uniform(key_hadamard().address))});
      key.end_mix(mixed);
    }
    store_key(key, m_tile_row(own_half) < tokens ? slot : -1);
    if constexpr (kIsInt8<T>) store_head_weights(first, tokens);
  }

  // The first part's, which becomes the total.
  __device__ SumRow& sums(int row) const {
    return static_cast<SumRow*>(__cvta_shared_to_generic(address_))[row * p_.parts];
  }

  __device__ void load_sums(int first, int tokens, int pass) const {
    if (pass) fence_async_proxy(), warpgroup_sync();
    pdl_wait();
    if (thread_in_group() == 0) {
      const int bytes = tokens * p_.parts * sizeof(SumRow);
      full_.arrive_and_expect_tx(bytes);
      tma_load_1d(address_, p_.sums + int64_t{first} * p_.parts * kSumColumns, bytes, full_);
    }
    __syncwarp();
    full_.wait(pass);
  }

  __device__ void add_parts(int tokens) const {
    constexpr int kVectors = kSumColumns / 4;
#pragma unroll 1
    for (unsigned item = thread_in_group(); item < tokens * kVectors; item += kWarpgroupSize) {
      float4* parts = &sums(item / kVectors)[item % kVectors];
      float4 total = *parts;
#pragma unroll 4
      for (int part = 1; part < p_.parts; ++part) {
        const float4 term = parts[part * kVectors];
        total = {total.x + term.x, total.y + term.y, total.z + term.z, total.w + term.w};
      }
      *parts = total;
    }
    warpgroup_sync();
  }

  // As in `Head::quantiser`, a lane has the `slot` of one of its two rows.
  __device__ void store_key(Head<T>& key, int slot) const {
    const Cache& cache = p_.cache;
    const Quantiser<T> own = key.quantiser(p_, slot >= 0);
    const Row row = Row::of_slot(cache, slot);
    if (slot >= 0 && lane_part() < 2) row.scale<decltype(own.scale)>(cache) = own.scale;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t start = of_row(half, slot >= 0 ? row.offset(cache.codes) : -1);
      uint8_t* codes = cache.codes.data + start;
      key.for_vectors(half, of_row(half, own.gain), p_.mixes_keys, [&](int column, auto vector) {
        if (cache.is_aligned) {
          store_vector(codes + column, vector, start >= 0);
        } else if (start >= 0) {
          unrolled<4>([&](int i) { scatter_codes(cache, codes, column + 4 * i, vector.pairs[i]); });
        }
      });
    }
  }

  __device__ void store_head_weights(int first, int tokens) const {
    const int head = thread_in_group() % kMaxHeads;
    if (head >= p_.heads) return;
    const auto& [weights, strides, is_wide] = p_.head_weights;
#pragma unroll 2
    for (int row = thread_in_group() / kMaxHeads; row < tokens; row += kWarpgroupSize / kMaxHeads) {
      const float sum = reinterpret_cast<const float*>(sums(row))[place_of_sum(kHeadDim + head)];
      weights[(first + row) * strides[0] + head * strides[1]] = pack<fp16>(head_weight(p_, sum), 0);
    }
  }

  const EncodeParams& p_;
  Mbarrier &full_, &hadamard_full_;
  const uint32_t address_;
};

}  // namespace tilewright::indexer
