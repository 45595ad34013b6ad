// A team adds the parts of some tokens' sums in order, and finishes their keys and head weights.
//
// It works on a batch of 8 tokens at a time. Each has 16 lanes, and a lane has 8 values of the key.
#pragma once

#include "csrc/common/cuda/memory.cuh"
#include "csrc/indexer/cuda/pairs.cuh"
#include "csrc/indexer/cuda/ring.cuh"

namespace tilewright::indexer {

constexpr int kTokenLanes = kHeadDim / 8;
constexpr int kBatch = kWarpgroupSize / kTokenLanes;
constexpr int kGroup = 4 * kBatch;  // tokens whose parts are added in one go

// The bf16 rows are padded against bank conflicts.
struct alignas(16) KeyMemory {
  float sums[kGroup][kSumColumns];
  uint16_t keys[kBatch][kHeadDim + 32];
  uint16_t mixed[kBatch][kHeadDim + 8];
};

__device__ __forceinline__ int team_thread() { return threadIdx.x % kWarpgroupSize; }
__device__ __forceinline__ int batch_row() { return team_thread() / kTokenLanes; }
__device__ __forceinline__ int first_column() { return team_thread() % kTokenLanes * 8; }

// Combines `value` across a token's lanes.
template <class T, class Combine>
__device__ __forceinline__ T across_token(T value, Combine combine) {
#pragma unroll
  for (int lanes = 1; lanes < kTokenLanes; lanes *= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, lanes));
  }
  return value;
}

struct alignas(16) Floats {
  float values[8];
};

class LayerNorm {
 public:
  __device__ explicit LayerNorm(const float* factors)
      : gamma_(*reinterpret_cast<const Floats*>(factors + first_column())),
        beta_(*reinterpret_cast<const Floats*>(factors + kHeadDim + first_column())) {}

  __device__ Packed<8> operator()(Floats key, float eps) const {
    float* x = key.values;
    const float mean = mean_of(((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7])));
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] -= mean, squares = fmaf(x[i], x[i], squares);
    const float gain = rsqrtf(mean_of(squares) + eps);
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = fmaf(x[i] * gain, gamma_.values[i], beta_.values[i]);
    return {pack<bf16>(x[0], x[1]), pack<bf16>(x[2], x[3]), pack<bf16>(x[4], x[5]),
            pack<bf16>(x[6], x[7])};
  }

 private:
  __device__ static float mean_of(float sum) {
    return across_token(sum, [](float a, float b) { return a + b; }) * (1.0f / kHeadDim);
  }

  Floats gamma_, beta_;
};

// The product with the Hadamard matrix, of which each warp holds 32 columns.
class Mixer {
 public:
  __device__ explicit Mixer(const uint16_t* transposed) {
#pragma unroll
    for (int i = 0; i < kEights * kVectors; ++i) {
      const int at = column(i / kVectors) * kHeadDim + depth(i % kVectors);
      matrix_[i / kVectors][i % kVectors] = load_vector<8>(transposed + at, transposed);
    }
  }

  __device__ Packed<8> operator()(const Packed<8>& key, KeyMemory& memory) const {
    vector_at(memory.keys[batch_row()] + first_column()) = key;
    warpgroup_sync();
    float sums[kEights / 2][4] = {};
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const Packed<8> keys = vector_at(memory.keys[lane_row()] + depth(v));
#pragma unroll
      for (int i = 0; i < kEights * 2; i += 2) {
        const int eight = i % kEights, pair = i / kEights * 2;
        mma<bf16>(sums[eight / 2], matrix_[eight][v].pairs + pair,
                  matrix_[eight + 1][v].pairs + pair, keys.pairs + pair);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kEights; ++i) {
      memory.mixed[2 * lane_part() + i % 2][column(i / 2)] = pack<bf16>(sums[i / 4][i % 4], 0);
    }
    warpgroup_sync();
    return vector_at(memory.mixed[batch_row()] + first_column());
  }

 private:
  static constexpr int kEights = kHeadDim / kTeamWarps / 8, kVectors = kHeadDim / 32;

  __device__ static int column(int eight) {
    return 8 * (team_thread() / kWarpSize * kEights + eight) + lane_row();
  }
  __device__ static int depth(int vector) { return 32 * vector + 8 * lane_part(); }
  __device__ static Packed<8>& vector_at(uint16_t* values) {
    return *reinterpret_cast<Packed<8>*>(values);
  }

  Packed<8> matrix_[kEights][kVectors];
};

template <bool kNeox>
class KeyTeam {
 public:
  // It is the `index`-th of the teams that finish keys.
  __device__ KeyTeam(const FinishParams& p, KeyMemory& memory, int index)
      : p_(p), memory_(memory), first_(index * p.share), end_(min(first_ + p.share, p.tokens)) {}

  // Code is slow the first time that it runs. With time to spare, it first runs on no tokens.
  __device__ void run() const {
    if (first_ >= end_) return;
    const LayerNorm normalise(p_.layer_norm);
    const Mixer mix(p_.hadamard);
TRACE(7, team_thread() == 0) // TRACE
#pragma unroll 1
    for (int batch = p_.rehearses ? first_ - kBatch : first_; batch < end_; batch += kBatch) {
      const int token = batch + batch_row(), done = max(batch - first_, 0);
      const bool exists = token >= first_ && token < end_;
      const Inputs inputs = load_inputs(exists ? token : first_);
      if (batch == first_) wait_for_predecessor();
TRACE(8, team_thread() == 0 && batch == first_) // TRACE
      if (done % kGroup == 0) add_parts(batch, batch < first_ ? 0 : min(kGroup, end_ - batch));
TRACE(9, team_thread() == 0 && batch == first_) // TRACE
      const float* sums = memory_.sums[exists ? done % kGroup + batch_row() : 0];
      Packed<8> key = normalise(*reinterpret_cast<const Floats*>(sums + first_column()), p_.eps);
      rotate(key, inputs);
      if (p_.hadamard) key = mix(key, memory_);
TRACE(10, team_thread() == 0 && batch == first_) // TRACE
      store_key(key, exists ? inputs.slot : -1);
      store_head_weights(sums + kHeadDim, token, exists);
TRACE(11, team_thread() == 0) // TRACE
    }
  }

 private:
  struct Inputs {
    Packed<8> cos, sin;
    int64_t slot;
  };

  __device__ Inputs load_inputs(int token) const {
    const auto angles = [&](const Strided<const uint16_t>& table) {
      return load_vector<8>(table.data + token * table.strides[0] + first_column() % kRope);
    };
    const int64_t at = token * p_.slots.strides[0];
    return {angles(p_.cos), angles(p_.sin),
            p_.slots_are_int64 ? static_cast<const int64_t*>(p_.slots.data)[at]
                               : static_cast<const int32_t*>(p_.slots.data)[at]};
  }

  // A thread takes two columns down the rows of all the tokens' parts, and undoes the order in
  // which project.cu stores them.
  __device__ void add_parts(int first_token, int tokens) const {
    constexpr int kAtOnce = 32;
    warpgroup_sync();
    if (const int pair = team_thread(); pair < kSumColumns / 2) {
      const float* source = p_.sums + int64_t{first_token} * p_.parts * kSumColumns + 2 * pair;
      const int column = pair / 8 * 16 + pair % 8 / 2 * 2 + pair % 2 * 8;
      float2 sum = {};
      int rows = tokens * p_.parts, token = 0, part = 0;
      do {
        Packed<4> terms[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i, source += kSumColumns) {
          terms[i] = load_vector<4>(source, i < rows);
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          sum.x += __uint_as_float(terms[i].pairs[0]), sum.y += __uint_as_float(terms[i].pairs[1]);
          if (++part < p_.parts) continue;
          if (i < rows) *reinterpret_cast<float2*>(&memory_.sums[token][column]) = sum;
          sum = {}, part = 0, ++token;
        }
      } while ((rows -= kAtOnce) > 0);
    }
    warpgroup_sync();
  }

  __device__ static void rotate(Packed<8>& key, const Inputs& inputs) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t& pair = key.pairs[i];
      const float2 partners = kNeox ? partners_across(__shfl_xor_sync(kAllLanes, pair, kRope / 16),
                                                      first_column() < kRope / 2)
                                    : partners_within(pair);
      const uint32_t turned = turn(pair, partners, inputs.cos.pairs[i], inputs.sin.pairs[i]);
      if (first_column() < kRope) pair = turned;
    }
  }

  __device__ void store_key(const Packed<8>& key, int64_t slot) const {
    const uint32_t* pairs = key.pairs;
    const uint32_t peaks = larger(larger(pairs[0], pairs[1]), larger(pairs[2], pairs[3]));
    const uint32_t peak = peak_of(across_token(peaks, larger));
    const bool is_live = slot >= 0 && slot < p_.cache_slots;
    const Quantiser quantiser(is_live ? peak : __float_as_uint(1));
    const uint2 codes = {codes_of(pairs[0], pairs[1], quantiser.gain),
                         codes_of(pairs[2], pairs[3], quantiser.gain)};

    const uint32_t block = uint32_t(slot) / p_.page, row = uint32_t(slot) % p_.page;
    const auto place = [&](const auto& cache) {
      return cache.data + block * cache.strides[0] + row * cache.strides[1];
    };
    if (is_live && first_column() == 0) *place(p_.k_scale_cache) = quantiser.scale;
    if (is_live && p_.cache_is_aligned) {
      *reinterpret_cast<uint2*>(place(p_.k_cache) + first_column()) = codes;
    } else if (is_live) {
#pragma unroll 1
      for (int i = 0; i < 8; ++i) {
        const int64_t at = (first_column() + i) * p_.k_cache.strides[2];
        place(p_.k_cache)[at] = __byte_perm(codes.x, codes.y, i);
      }
    }
  }

  __device__ void store_head_weights(const float* sums, int token, bool wanted) const {
    const auto& [weights, strides] = p_.head_weights;
    const int first = team_thread() % kTokenLanes * 4;
    const float4 own = *reinterpret_cast<const float4*>(sums + first);
    const auto scaled = [&](float low, float high) {
      const float2 rounded = unpack<bf16>(pack<bf16>(low, high));
      return pack<fp16>(rounded.x * p_.head_weight_factor, rounded.y * p_.head_weight_factor);
    };
    store_strided<4>(weights + token * strides[0] + first * strides[1], strides[1],
                     wanted ? p_.heads - first : 0, {scaled(own.x, own.y), scaled(own.z, own.w)});
  }

  const FinishParams& p_;
  KeyMemory& memory_;
  const int first_, end_;
};

}  // namespace tilewright::indexer
