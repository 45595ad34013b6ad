// The delta net's last step, which takes a chunk's outputs from both blocks of a pair to memory.
//
// A warpgroup does it, for every second chunk: the scorer, or where there is a helper, one that
// would be idle. Eight lanes share a row. The MMAs keep shared memory so busy that any load takes
// hundreds of cycles, so all of them go out together.
#pragma once

#include "csrc/gated_delta_rule/cuda/prefill/stages.cuh"

namespace tilewright::gated_delta_rule::prefill {

template <class T>
class GatedNorm {
  static constexpr int kRows = 4, kRowStep = kChunk / kRows;  // a lane's

 public:
  __device__ explicit GatedNorm(const NetParams& p)
      : p_(p), thread_(unhoisted(thread_in_group())) {}

  // As a warpgroup of its own.
  __device__ void run(Stage* stages) const {
#pragma unroll 1
    for (Chunks at(stages, {uint32_t(own_block())});; at.advance(kPair)) {
      at.consumer_wait();
      const bool is_end = at.stage().chunk.is_end;
      at.stage().empty.arrive();
      if (at.step >= kPair) write(at.after(-kPair));
      if (is_end) return;
    }
  }

  __device__ void write(Chunks at) const {
    Stage& stage = at.stage();
    stage.outputs_full.wait(at.phase());
    const Outputs outputs = stage.outputs;
    if (!outputs.tokens) return release(stage);

    const int first_row = thread_ / 8, column = thread_ % 8 * 8;
    const T* z = static_cast<const T*>(p_.z.data) + outputs.head * p_.z.strides[1] + column;
    Packed<8> values[kPair][kRows], gates[kPair][kRows];
    unrolled<kPair * kRows>([&](int i) {
      const int block = i % kPair;
      const uint32_t first = StageTiles(at.index()).v().vector(first_row, thread_ % 8);
      values[block][i / kPair] =
          load_dsmem(mapa(block, first) + i / kPair * kRowStep * SmemTile::kRowBytes);
    });
    unrolled<kRows>([&](int i) {
      const int token = outputs.token + min(first_row + i * kRowStep, outputs.tokens - 1);
      unrolled<kPair>([&](int block) {
        gates[block][i] = load_vector<8>(z + token * p_.z.strides[0] + block * kColumns);
      });
    });

    float scales[kRows];  // halved, for the sigmoid
    unrolled<kRows>([&](int i) {
      float even = 0.0f, odd = 0.0f;
      unrolled<kPair>([&](int block) { add_squares<T>(even, odd, values[block][i]); });
      float sum = even + odd;
      unrolled<3>([&](int bit) { sum += __shfl_xor_sync(kAllLanes, sum, 1 << bit); });
      scales[i] = 0.5f * rsqrtf(fmaf(sum, 1.0f / kDim, p_.eps));
    });
    release(stage);

    T* o = static_cast<T*>(p_.o.data) +
           offset_of(p_.o, 0, outputs.token + first_row, outputs.head) + column;
    const float4* weights = reinterpret_cast<const float4*>(p_.wide_norm_weight + column);
#pragma unroll 1
    for (int block = 0; block < kPair; ++block, o += kColumns, weights += kColumns / 4) {
      const float4 low = __ldca(weights), high = __ldca(weights + 1);
      const float weight[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
      unrolled<kRows>([&](int i) {
        store_vector(o + i * kRowStep * p_.o.strides[1],
                     gated(values[0][i], gates[0][i], weight, scales[i]),
                     first_row + i * kRowStep < outputs.tokens);
        values[0][i] = values[1][i], gates[0][i] = gates[1][i];
      });
    }
  }

 private:
  __device__ static void release(Stage& stage) {
    stage.outputs_empty.arrive();
    __syncwarp();
    if (lane_index() == 0) stage.outputs_empty.arrive_in(own_block() ^ 1);
  }

  __device__ Packed<8> gated(Packed<8> values, const Packed<8>& gates, const float (&weights)[8],
                             float half_scale) const {
    const auto one = [&](float value, float z, float weight) {
      value *= fmaf(tanh_fast(0.5f * z), half_scale, half_scale);
      if (!p_.gate_is_sigmoid) value *= z;
      return value * weight;
    };
    unrolled<4>([&](int i) {
      const float2 x = unpack<T>(values.pairs[i]), z = unpack<T>(gates.pairs[i]);
      values.pairs[i] = pack<T>(one(x.x, z.x, weights[2 * i]), one(x.y, z.y, weights[2 * i + 1]));
    });
    return values;
  }

  const NetParams& p_;
  const int thread_;
};

}  // namespace tilewright::gated_delta_rule::prefill
