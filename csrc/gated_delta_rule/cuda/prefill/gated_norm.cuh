// The delta net's last step, on rows of one head. A warpgroup does it, eight lanes to a row.
#pragma once

#include "csrc/common/cuda/ptx/wgmma.cuh"
#include "csrc/gated_delta_rule/cuda/inputs.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/params.h"

namespace tilewright::gated_delta_rule::prefill {

struct OutputRows {
  int token, head, tokens;
};

class GatedNorm {
 public:
  struct alignas(16) Weights {
    float2 pairs[4];
  };

  // `weights` is this warpgroup's own shared memory.
  __device__ GatedNorm(const NetParams& p, Weights (&weights)[kDim / 8])
      : p_(p), weights_(weights) {
    weight_ = {p.norm_weight, thread_in_group() * p.norm_weight.strides[0]};
  }

  // Once, before any outputs are gated. It waits for a load.
  __device__ void share_weights() const {
    reinterpret_cast<float*>(weights_)[thread_in_group()] = weight_.value();
    warpgroup_sync();
  }

  __device__ static int vector() { return thread_in_group() % 8; }
  __device__ static int column(int half) { return half * kColumns + 8 * vector(); }

  __device__ bf16* output(OutputRows rows, int row, int half) const {
    return static_cast<bf16*>(p_.o.data) + offset_of(p_.o, 0, rows.token + row, rows.head) +
           column(half);
  }

  // Writes `kCount` rows from `first` on. `load(row, half)` gives the lane's vector of the rule's
  // outputs. All loads go out together.
  template <int kCount, bool kSharesWeights, class Load>
  __device__ void write(OutputRows rows, int first, Load load) const {
    constexpr int kRows = kCount / 16;  // a lane's
    const auto row_of = [&](int i) { return first + thread_in_group() / 8 + 16 * i; };
    const bf16* z = static_cast<const bf16*>(p_.z.data) + rows.head * p_.z.strides[1];
    Packed<8> values[kRows][kPair], gates[kRows][kPair];
    unrolled<kRows * kPair>([&](int i) {
      const int row = row_of(i / kPair), half = i % kPair;
      values[i / kPair][half] = load(row, half);
      gates[i / kPair][half] = load_vector<8>(
          z + (rows.token + row) * p_.z.strides[0] + column(half), row < rows.tokens);
    });

    if constexpr (kSharesWeights) share_weights();

    float norms[kRows];  // 0 for a row of zeros, as padding has: it stays so, whatever z holds
    unrolled<kRows>([&](int i) {
      float even = 0.0f, odd = 0.0f;
      unrolled<kPair>([&](int half) { add_squares<bf16>(even, odd, values[i][half]); });
      float sum = even + odd;
      unrolled<3>([&](int bit) { sum += __shfl_xor_sync(kAllLanes, sum, 1 << bit); });
      norms[i] = sum == 0 ? 0.0f : rsqrtf(fmaf(sum, 1.0f / kDim, p_.eps));
    });
#pragma unroll 1  // or ptxas would move loads down to their uses
    for (int half = 0; half < kPair; ++half) {
      const Weights own = weights_[column(half) / 8];
      unrolled<kRows>([&](int i) {
        store_vector(output(rows, row_of(i), half), gated(values[i][0], gates[i][0], own, norms[i]),
                     row_of(i) < rows.tokens);
        values[i][0] = values[i][1], gates[i][0] = gates[i][1];
      });
    }
  }

 private:
  // The sigmoid of z is (1 + tanh(z / 2)) / 2.
  __device__ Packed<8> gated(Packed<8> values, const Packed<8>& gates, const Weights& own,
                             float norm) const {
    const auto one = [&](float value, float z, float weight) {
      const float gate = fmaf(tanh_fast(0.5f * z), 0.5f * norm, 0.5f * norm);
      return value * gate * (weight * (p_.gate_is_sigmoid ? 1.0f : z));
    };
    const uint32_t kept = unhoisted(norm == 0 ? 0 : -1);  // a branch would cost more
    unrolled<4>([&](int i) {
      const float2 x = unpack<bf16>(values.pairs[i]), z = unpack<bf16>(gates.pairs[i]);
      values.pairs[i] =
          pack<bf16>(one(x.x, z.x, own.pairs[i].x), one(x.y, z.y, own.pairs[i].y)) & kept;
    });
    return values;
  }

  const NetParams& p_;
  Weights* const weights_;
  Scalar<bf16> weight_;
};

}  // namespace tilewright::gated_delta_rule::prefill
