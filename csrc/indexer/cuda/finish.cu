// The second kernel: adds the parts of each token's sums in order, and finishes its key and its head
// weights. A warp has a token, and the warps of a block share the Hadamard product.
#include "csrc/common/cuda/memory.cuh"
#include "csrc/common/cuda/mma.cuh"
#include "csrc/common/cuda/sync.cuh"
#include "csrc/indexer/cuda/encode.cuh"
#include "csrc/indexer/cuda/params.h"

namespace tilewright::indexer {
namespace {

constexpr int kWarps = kHeadDim / 16;
constexpr int kFewParts = 2, kManyParts = 28;  // whose loads are in flight together

// A lane has two pairs of the key and one of the head weights, in the order that keys.cuh stores.
__device__ __forceinline__ int key_column(int pair) {
  return 16 * lane_row() + 2 * lane_part() + 8 * pair;
}
__device__ __forceinline__ int first_head() {
  return lane_index() / 8 * 16 + lane_index() % 8 / 2 * 2 + lane_index() % 2 * 8;
}

struct Sums {
  float2 key[2], heads;
};

struct Key {
  uint32_t pairs[2];
};

template <int kAtOnce>
__device__ __forceinline__ Sums add_parts(const FinishParams& p, int64_t token) {
  Sums sums = {};
  for (int first = 0; first < p.parts; first += kAtOnce) {
    const float* rows = p.sums + (token * p.parts + first) * kSumColumns;
    Packed<8> keys[kAtOnce];
    Packed<4> heads[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float* row = rows + i * kSumColumns;
      keys[i] = load_vector<8>(row + 4 * lane_index(), first + i < p.parts);
      heads[i] = load_vector<4>(row + kHeadDim + 2 * lane_index(), first + i < p.parts);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const auto add = [](float2& sum, const uint32_t* bits) {
        sum.x += __uint_as_float(bits[0]), sum.y += __uint_as_float(bits[1]);
      };
      add(sums.key[0], keys[i].pairs), add(sums.key[1], keys[i].pairs + 2);
      add(sums.heads, heads[i].pairs);
    }
  }
  return sums;
}

__device__ __forceinline__ void store_head_weights(const FinishParams& p, int token, float2 sums) {
  const float2 rounded = unpack<bf16>(pack<bf16>(sums.x, sums.y));
  const uint32_t pair =
      pack<fp16>(rounded.x * p.head_weight_factor, rounded.y * p.head_weight_factor);
  const auto& [data, strides] = p.head_weights;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int head = first_head() + i;
    if (head < p.heads) data[token * strides[0] + head * strides[1]] = pair >> 16 * i;
  }
}

__device__ __forceinline__ float mean_of_row(float value) {
#pragma unroll
  for (int lanes = 1; lanes < kWarpSize; lanes *= 2) {
    value += __shfl_xor_sync(kAllLanes, value, lanes);
  }
  return value * (1.0f / kHeadDim);
}

// What a lane needs to take its columns through LayerNorm and RoPE.
class Factors {
 public:
  __device__ Factors(const FinishParams& p, int token) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int column = key_column(i);
      gamma_[i] = *reinterpret_cast<const float2*>(p.layer_norm + column);
      beta_[i] = *reinterpret_cast<const float2*>(p.layer_norm + kHeadDim + column);
      const auto load = [&](const Strided<const uint16_t>& angles) {
        return *reinterpret_cast<const uint32_t*>(angles.data + token * angles.strides[0] +
                                                  column % kRope);
      };
      cos_[i] = load(p.cos), sin_[i] = load(p.sin);
    }
  }

  __device__ Key normalise(const float2 (&sums)[2], float eps) const {
    const float mean = mean_of_row((sums[0].x + sums[0].y) + (sums[1].x + sums[1].y));
    float2 centred[2];
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      centred[i] = {sums[i].x - mean, sums[i].y - mean};
      squares = fmaf(centred[i].x, centred[i].x, fmaf(centred[i].y, centred[i].y, squares));
    }
    const float deviation = sqrtf(mean_of_row(squares) + eps);
    Key key;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      key.pairs[i] = pack<bf16>(fmaf(centred[i].x / deviation, gamma_[i].x, beta_[i].x),
                                fmaf(centred[i].y / deviation, gamma_[i].y, beta_[i].y));
    }
    return key;
  }

  __device__ void rotate(Key& key, bool is_neox) const {
    constexpr int kLanesApart = kRope / 2 / 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      uint32_t& pair = key.pairs[i];
      const uint32_t other = __shfl_xor_sync(kAllLanes, pair, kLanesApart);
      const float2 partners =
          is_neox ? partners_across(other, key_column(i) < kRope / 2) : partners_within(pair);
      if (key_column(i) < kRope) pair = turn(pair, partners, cos_[i], sin_[i]);
    }
  }

 private:
  float2 gamma_[2], beta_[2];
  uint32_t cos_[2], sin_[2];
};

// A warp's 16 columns of the Hadamard matrix.
class Mixer {
 public:
  __device__ explicit Mixer(const uint16_t* transposed) {
#pragma unroll
    for (int i = 0; i < 2 * kVectors; ++i) {
      const int at = column(i / kVectors) * kHeadDim + depth(i % kVectors);
      vectors_[i / kVectors][i % kVectors] =
          load_vector<8, Reuse::kByBlock>(transposed + at, transposed);
    }
  }

  // Every warp of the block must come here.
  __device__ void mix(Key& key) const {
    __shared__ alignas(16) uint16_t keys[kWarps][kHeadDim + 32];  // padded against bank conflicts
    __shared__ alignas(8) float mixed[kWarps][kHeadDim + 4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      *reinterpret_cast<uint32_t*>(&keys[warp_index()][key_column(i)]) = key.pairs[i];
    }
    __syncthreads();
    float sums[4] = {};
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const auto values = *reinterpret_cast<const Packed<8>*>(&keys[lane_row()][depth(v)]);
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        mma<bf16>(sums, vectors_[0][v].pairs + i, vectors_[1][v].pairs + i, values.pairs + i);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) mixed[2 * lane_part() + i % 2][column(i / 2)] = sums[i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float2 pair = *reinterpret_cast<const float2*>(&mixed[warp_index()][key_column(i)]);
      key.pairs[i] = pack<bf16>(pair.x, pair.y);
    }
  }

 private:
  static constexpr int kVectors = kHeadDim / 32;

  __device__ static int column(int half) { return 16 * warp_index() + lane_row() + 8 * half; }
  __device__ static int depth(int vector) { return 32 * vector + 8 * lane_part(); }

  Packed<8> vectors_[2][kVectors];
};

__device__ __forceinline__ int64_t slot_of(const FinishParams& p, int token) {
  const int64_t at = token * p.slots.strides[0];
  return p.slots_are_int64 ? static_cast<const int64_t*>(p.slots.data)[at]
                           : static_cast<const int32_t*>(p.slots.data)[at];
}

__device__ __forceinline__ void store_key(const FinishParams& p, int64_t slot, const Key& key) {
  if (slot < 0 || slot >= p.cache_slots) return;
  const int64_t block = slot / p.page, row = slot % p.page;
  const Quantiser quantiser(
      __reduce_max_sync(kAllLanes, peak_of(larger(key.pairs[0], key.pairs[1]))));
  const uint32_t codes = quantiser.codes(key.pairs[0], key.pairs[1]);
  const auto& [cache, strides] = p.k_cache;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int column = key_column(i / 2) + i % 2;
    cache[block * strides[0] + row * strides[1] + column * strides[2]] = codes >> 8 * i;
  }
  const auto& scales = p.k_scale_cache;
  if (lane_index() == 0) {
    scales.data[block * scales.strides[0] + row * scales.strides[1]] = quantiser.scale();
  }
}

template <int kAtOnce>
__global__ void __launch_bounds__(kWarps * kWarpSize, kAtOnce == kFewParts ? 3 : 1)
    finish(const __grid_constant__ FinishParams p) {
  release_successor();
const auto& p_ = p; TRACE(0, threadIdx.x == 0) // TRACE
  const int token = blockIdx.x * p.rows + warp_index();
  const bool has_token = warp_index() < p.rows && token < p.tokens;
  wait_for_predecessor();
TRACE(1, threadIdx.x == 0) // TRACE

  const Mixer mixer(p.hadamard);
  Key key = {};
  int64_t slot = -1;
  if (has_token) {
    slot = slot_of(p, token);
    const Factors factors(p, token);
    const Sums sums = add_parts<kAtOnce>(p, token);
    store_head_weights(p, token, sums.heads);
TRACE(2, threadIdx.x == 0) // TRACE
    key = factors.normalise(sums.key, p.eps);
TRACE(3, threadIdx.x == 0) // TRACE
    factors.rotate(key, p.is_neox);
  }
  if (p.hadamard) mixer.mix(key);
TRACE(4, threadIdx.x == 0) // TRACE
  store_key(p, slot, key);
TRACE(5, threadIdx.x == 0) // TRACE
}

}  // namespace

Kernel<FinishParams> finish_kernel(const Plan& plan, int tokens, int device) {
  return {plan.parts <= 2 * kFewParts ? finish<kFewParts> : finish<kManyParts>,
          {ceil_div(tokens, plan.finished_rows), kWarps * kWarpSize},
          device};
}

}  // namespace tilewright::indexer
