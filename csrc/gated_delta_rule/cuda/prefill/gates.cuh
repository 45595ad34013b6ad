// A chunk's gates, and their running sum. One warp finds them, two tokens a lane.
#pragma once

#include "csrc/gated_delta_rule/cuda/prefill/stages.cuh"

namespace tilewright::gated_delta_rule::prefill {

template <class T>
class ChunkGates {
 public:
  // Absent tokens get no decay and a beta of 0, so they change nothing.
  __device__ void read(const Params& p, const Unit& unit, int token, int tokens) {
    const int first = 2 * lane_index();
    Gates<T> gates[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int own = token + min(first + i, tokens - 1);
      gates[i] = {p, offset_of(p.g, unit.batch, own, unit.head),
                  offset_of(p.beta, unit.batch, own, unit.head), unit.head};
    }

    // Any lower decay is 0 as well, and would cost the running sum its precision.
    constexpr float kLowest = -160.0f;
    float steps[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float step = gates[i].log_decay(p) * kLog2OfE;
      steps[i] = first + i >= tokens ? 0.0f : step < kLowest ? kLowest : step;
      betas_[i] = first + i >= tokens ? 0.0f : gates[i].beta(p);
    }
    const float sum = running_sum(steps[0] + steps[1]);
    decays_[0] = sum - steps[1], decays_[1] = sum;
  }

  // As if q and k needed no norm.
  __device__ void write(Stage& stage, float scale) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane_index() + i;
      const int balance = kIsScaled<T> ? 0 : balance_of(betas_[i]);
      const float beta = betas_[i] * power_of_two(-balance);
      stage.decay[token] = decays_[i];
      stage.key_decay[token] = decays_[i] - balance;
      stage.key_unit[token] = power_of_two(balance);
      stage.beta[token] = beta;
      stage.key_gain[token] = -beta;
      stage.query_gain[token] = scale;
      stage.key_norm[token] = 1.0f;
    }
  }

 private:
  // The triangular system is held in fp16, and beta_i k_i . k_j may be far outside its range. But a
  // stable rule has beta |k|^2 <= 2, so moving about the root of beta from each token's column to
  // its row bounds every entry by 2^11. This is that factor's exponent: 0 for an ordinary beta.
  __device__ static int balance_of(float beta) {
    const int exponent = exponent_of(beta);
    return (exponent - min(max(exponent, -16), 0)) / 2;
  }

  float decays_[2], betas_[2];
};

}  // namespace tilewright::gated_delta_rule::prefill
