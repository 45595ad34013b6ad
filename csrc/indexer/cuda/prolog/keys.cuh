// A consumer adds the parts of some tokens' sums in order, and finishes their keys and head
// weights.
//
// This comes before the block's queries, and borrows their pipeline for the consumers' sums and the
// keys' Hadamard matrix.
#pragma once

#include "csrc/common/cuda/ptx/ld_st.cuh"
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/indexer/cuda/prolog/head.cuh"

namespace tilewright::indexer {

struct KeyBarriers {
  Mbarrier sums_full[kConsumers], hadamard_full;

  // For one whole warp.
  __device__ void init() {
    if (lane_index() < kConsumers) sums_full[lane_index()].init(1);
    if (lane_index() == 0) hadamard_full.init(1);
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
  __device__ void apply(const SumRow& sums, float eps, Head& head, int half) const {
    float2 x[kQuads], total = {}, squares = {};
#pragma unroll
    for (int b = 0; b < Head::kBlocks; ++b) {
      const float4 four = sums[4 * b + lane_part()];
      x[2 * b] = {four.x, four.y}, x[2 * b + 1] = {four.z, four.w};
      total.x += four.x + four.z, total.y += four.y + four.w;
    }
    const float mean = mean_of_row(total);
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const float2 centred = x[quad] = {x[quad].x - mean, x[quad].y - mean};
      squares = {fmaf(centred.x, centred.x, squares.x), fmaf(centred.y, centred.y, squares.y)};
    }
    const float gain = rsqrtf(mean_of_row(squares) + eps);
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      head.pair(half, quad) = pack<bf16>(fmaf(x[quad].x * gain, gamma_[quad].x, beta_[quad].x),
                                         fmaf(x[quad].y * gain, gamma_[quad].y, beta_[quad].y));
    }
  }

 private:
  static constexpr int kQuads = kHeadDim / 8;

  __device__ static float mean_of_row(float2 own) {
    float sum = own.x + own.y;
    sum += __shfl_xor_sync(kAllLanes, sum, 1);
    sum += __shfl_xor_sync(kAllLanes, sum, 2);
    return sum * (1.0f / kHeadDim);
  }

  float2 gamma_[kQuads], beta_[kQuads];
};

template <bool kNeox>
class KeyConsumer {
 public:
  __device__ KeyConsumer(const FinishParams& p, KeyBarriers& barriers, int consumer)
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
    if (p_.mixes) hadamard_full_.wait(0);  // before the pipeline is filled
  }

 private:
  __device__ void finish(int first, int tokens, int pass) const {
    // Rows past the tokens repeat the last.
    const int rows[] = {min(m_tile_row(0), tokens - 1), min(m_tile_row(1), tokens - 1)};
    const int own_half = lane_part() % 2;
    const LayerNorm norm(p_.layer_norm);
    Angles cos, sin;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      cos.load(half, p_.cos.data + (first + rows[half]) * p_.cos.strides[0]);
      sin.load(half, p_.sin.data + (first + rows[half]) * p_.sin.strides[0]);
    }
    const int64_t slot = read_index(p_.slots, first + (own_half ? rows[1] : rows[0]));
    load_sums(first, tokens, pass);
    if (p_.parts > 1) add_parts(tokens);

    Head key;
#pragma unroll
    for (int half = 0; half < 2; ++half) norm.apply(sums(rows[half]), p_.eps, key, half);
    key.rotate<kNeox>(cos, sin);
    if (p_.mixes) {
      Accumulator<kHeadDim> mixed;
      hadamard_full_.wait(0);
      key.begin_mix(mixed, {uint32_t(uniform(key_hadamard().address))});
      key.end_mix(mixed);
    } else {
      key.gather_vectors();
    }
    const bool is_live = m_tile_row(own_half) < tokens && slot >= 0 && slot < p_.cache_slots;
    store_key(key, is_live ? slot : -1);
    store_head_weights(first, tokens);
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
  __device__ void store_key(const Head& key, int slot) const {
    const Quantiser own = key.quantiser(slot >= 0);
    const uint32_t block = uint32_t(slot) / p_.page, row = uint32_t(slot) % p_.page;
    const auto offset = [&](const auto& cache) {
      return block * cache.strides[0] + row * cache.strides[1];
    };
    if (slot >= 0 && lane_part() < 2) p_.k_scale_cache.data[offset(p_.k_scale_cache)] = own.scale;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float gain = of_row(half, own.gain);
      const int64_t start = of_row(half, slot >= 0 ? offset(p_.k_cache) : -1);
      if (p_.cache_is_aligned) {
        key.store_codes(half, gain, p_.k_cache.data + start, start >= 0);
      } else if (start >= 0) {
        key.scatter_codes(half, gain, p_.k_cache.data + start, p_.k_cache.strides[3]);
      }
    }
  }

  __device__ void store_head_weights(int first, int tokens) const {
    const int head = thread_in_group() % kMaxHeads;
    if (head >= p_.heads) return;
    const int column = kHeadDim + head / 16 * 16 + head % 8 / 2 * 4 + head % 16 / 8 * 2 + head % 2;
    const auto& [weights, strides, is_wide] = p_.head_weights;
#pragma unroll 2
    for (int row = thread_in_group() / kMaxHeads; row < tokens; row += kWarpgroupSize / kMaxHeads) {
      const float sum = reinterpret_cast<const float*>(sums(row))[column];
      const float weight = unpack<bf16>(pack<bf16>(sum, 0)).x * p_.head_weight_factor;
      weights[(first + row) * strides[0] + head * strides[1]] = pack<fp16>(weight, 0);
    }
  }

  const FinishParams& p_;
  Mbarrier &full_, &hadamard_full_;
  const uint32_t address_;
};

}  // namespace tilewright::indexer
