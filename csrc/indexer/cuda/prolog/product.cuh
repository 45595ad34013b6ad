// A consumer's M tile of `q_norm` times a head of `w_qb`, scaled, for each type of operands.
#pragma once

#include "csrc/common/cuda/gemm/fp8_promotion.cuh"
#include "csrc/indexer/cuda/prolog/head.cuh"
#include "csrc/indexer/cuda/prolog/schedule.cuh"

namespace tilewright::indexer {

// Named barriers. The first ones are the consumers' own.
enum NamedBarrier { kBarriersReady = 1 + kConsumers, kKeysFinished, kLastSteps };

// Block scales come a turn of steps at a time, one turn ahead. Lane t of each four loads step t's.
class TurnFactors {
 public:
  struct OfStep {
    float of_rows[2];

    __device__ float operator[](int i) const { return of_rows[i / 2 % 2]; }
  };

  __device__ TurnFactors(const OperandScales& scales, const int (&tokens)[2], int head)
      : scales_(scales), tokens_{tokens[0], tokens[1]}, head_(head) {
    load(0);
  }

  __device__ void begin_turn(int first_step) {
    unrolled<2>([&](int half) { factors_[half] = of_tokens_[half] * of_head_; });
    load(first_step + kTurnSteps);
  }

  __device__ OfStep operator[](int step) const {
    const auto of_row = [&](int half) { return __shfl_sync(kAllLanes, factors_[half], step, 4); };
    return {of_row(0), of_row(1)};
  }

 private:
  __device__ void load(int first_step) {
    const int step = first_step + lane_part();
    const TensorView<const float>& view = scales_.of_tokens;
    of_head_ = of_tokens_[0] = of_tokens_[1] = 0;
    if (step >= scales_.blocks) return;
    of_head_ = __ldcg(scales_.of_weights + head_ * scales_.blocks + step);
    unrolled<2>([&](int half) {
      of_tokens_[half] =
          __ldcg(view.data + tokens_[half] * view.strides[0] + step * view.strides[1]);
    });
  }

  const OperandScales& scales_;
  const int tokens_[2], head_;
  float of_tokens_[2], of_head_, factors_[2];
};

template <class T>
class Product {
 public:
  __device__ Product(const EncodeParams& p, OperandPipeline& at, Unit unit, int m_tile)
      : p_(p),
        at_(at),
        head_(unit.head),
        first_row_(uniform(m_tile * m_tile_pitch(p.plan))),
        meeting_(unit.m_tiles == 1 || p.lag < 0 ? -1 : max(p.steps - 1 - m_tile * p.lag, 0)) {
    const Tile tile = unit.m_tile(p, m_tile);
    unrolled<2>(
        [&](int half) { tokens_[half] = tile.first_token + min(m_tile_row(half), tile.rows - 1); });
  }

  // `column_scales` is the consumer's own shared memory.
  __device__ void into(Head<T>& head, float (&column_scales)[kHeadDim]) {
    if constexpr (kIsInt8<T>) {
      multiply_and_scale(head, column_scales);
    } else if constexpr (kIsFp8<T>) {
      multiply_blocks(head.values);
    } else {
      multiply(head.values);
    }
  }

 private:
  // Where both consumers multiply, the second holds back its last steps. Each then multiplies
  // during some of the other's encoding.
  __device__ void await_step(int step) const {
    if (step == meeting_) named_barrier_sync(kLastSteps, kConsumers * kWarpgroupSize);
    at_.consumer_wait();
  }

  template <class Acc>
  __device__ void issue(Acc& acc, bool add) const {
    wgmma_tiles<T>(acc, columns_of(at_.tokens().below(first_row_)), columns_of(at_.weights()), add);
  }

  // Returns the barrier that frees the stage.
  __device__ Mbarrier* leave_step() {
    Mbarrier* empty = &at_.stage().empty;
    at_.advance();
    return empty;
  }

  __device__ void multiply(Accumulator<kHeadDim, Sum<T>>& acc) {
    acc = {};
    acc.fence_operand();
    Mbarrier* previous = nullptr;
#pragma unroll 1
    for (int step = 0; step < p_.steps; ++step) {
      await_step(step);
      warpgroup_arrive();
      issue(acc, true);
      warpgroup_commit_batch();
      warpgroup_wait<1>();
      if (step) previous->arrive_as_warp();
      previous = leave_step();
    }
    warpgroup_wait();
    acc.fence_operand();
    previous->arrive_as_warp();
  }

  __device__ void multiply_and_scale(Head<T>& head, float (&column_scales)[kHeadDim]) {
    const auto& [of_tokens, of_weights, blocks] = p_.scales;
    const float own_column = of_weights[head_ * kHeadDim + thread_in_group()];
    const float of_rows[] = {of_tokens.data[tokens_[0] * of_tokens.strides[0]],
                             of_tokens.data[tokens_[1] * of_tokens.strides[0]]};
    warpgroup_sync();  // the last unit's column scales have been read
    Accumulator<kHeadDim, int> acc;
    multiply(acc);
    column_scales[thread_in_group()] = own_column;
    warpgroup_sync();
    const auto* pairs = reinterpret_cast<const float2*>(column_scales) + lane_part();
    unrolled<Head<T>::kQuads>([&](int quad) {
      const float2 two = pairs[4 * quad];
      unrolled<4>([&](int i) {
        head.values[4 * quad + i] = acc[4 * quad + i] * of_rows[i / 2] * (i % 2 ? two.y : two.x);
      });
    });
  }

  // While one step is multiplied, the one before it is scaled and added.
  __device__ void multiply_blocks(Accumulator<kHeadDim>& total) {
    TurnFactors factors(p_.scales, tokens_, head_);
    gemm::Fp8Promotion<kHeadDim> parts[2];
    total = {};
#pragma unroll 1
    for (int first = 0; first < p_.steps; first += kTurnSteps) {
      const auto start = [&](int i) {
        await_step(first + i);
        parts[i % 2].start([&](auto& part) { issue(part, false); });
        return leave_step();
      };
      Mbarrier* next = start(0);
      unrolled<kTurnSteps>([&](int i) {
        Mbarrier* const empty = next;
        if (i + 1 < kTurnSteps) next = start(i + 1);
        if (i == 0) factors.begin_turn(first);
        const TurnFactors::OfStep own = factors[i];
        i + 1 < kTurnSteps ? warpgroup_wait<1>() : warpgroup_wait();
        empty->arrive_as_warp();
        parts[i % 2].add_to(total.values, own);
      });
    }
  }

  const EncodeParams& p_;
  OperandPipeline& at_;
  const int head_, first_row_, meeting_;
  int tokens_[2];
};

}  // namespace tilewright::indexer
