// A unit's M tiles of `q_norm` times its head of `w_qb`, scaled, for each type of operands.
#pragma once

#include "csrc/common/cuda/gemm/fp8_promotion.cuh"
#include "csrc/indexer/cuda/prolog/head.cuh"
#include "csrc/indexer/cuda/prolog/schedule.cuh"

namespace tilewright::indexer {

// The token of this thread's row `i`, of two in each M tile. Rows past the tokens repeat the last.
__device__ __forceinline__ int token_of(const EncodeParams& p, Unit unit, int i) {
  const int row = unhoisted(m_tile_row(0)) + i % 2 * 8;
  return unit.m_tile(p, i / 2).first_token + min(row, p.plan.rows - 1);
}

// Block scales come a group of steps at a time, one group ahead. Lane t of each four loads step
// t's.
template <int kMTiles>
class GroupFactors {
 public:
  struct OfStep {
    float of_rows[2];

    __device__ float operator[](int i) const { return of_rows[i / 2 % 2]; }
  };

  __device__ GroupFactors(const EncodeParams& p, Unit unit) : p_(p), unit_(unit) { load(0); }

  __device__ void begin_group(int first_step) {
    unrolled<2 * kMTiles>([&](int i) { factors_[i] = of_tokens_[i] * of_head_; });
    load(first_step + kGroupSteps);
  }

  __device__ OfStep of(int step, int m_tile) const {
    const float* own = factors_ + 2 * m_tile;
    return {__shfl_sync(kAllLanes, own[0], step, 4), __shfl_sync(kAllLanes, own[1], step, 4)};
  }

 private:
  // Steps past the last multiply zeros.
  __device__ void load(int first_step) {
    const int step = min(first_step + lane_part(), p_.scales.blocks - 1);
    const TensorView<const float>& view = p_.scales.of_tokens;
    const float* of_step = view.data + step * view.strides[1];
    of_head_ = p_.scales.of_weights[unit_.head * p_.scales.blocks + step];
    unrolled<2 * kMTiles>(
        [&](int i) { of_tokens_[i] = of_step[token_of(p_, unit_, i) * view.strides[0]]; });
  }

  const EncodeParams& p_;
  const Unit unit_;
  float of_tokens_[2 * kMTiles], of_head_, factors_[2 * kMTiles];
};

// It calls `turn.await()` before its first MMA, and `turn.pass()` once it has asked for its last.
template <class T, int kMTiles>
class Product {
 public:
  __device__ Product(const EncodeParams& p, OperandPipeline& at, Unit unit)
      : p_(p), at_(at), unit_(unit), pitch_(uniform(m_tile_pitch(p.plan))) {}

  // `column_scales` is the consumer's own shared memory.
  template <class Turn>
  __device__ void into(Head<T> (&heads)[kMTiles], float (&column_scales)[kHeadDim], Turn turn) {
    if constexpr (kIsInt8<T>) {
      multiply_and_scale(heads, column_scales, turn);
    } else if constexpr (kIsFp8<T>) {
      multiply_blocks(heads, turn);
    } else {
      Accumulator<kHeadDim> acc[kMTiles] = {};
      multiply(acc, turn);
      unrolled<kMTiles>([&](int m) { heads[m].values = acc[m]; });
    }
  }

 private:
  // The bookkeeping goes between a stage's MMAs.
  template <class Turn>
  __device__ void multiply(Accumulator<kHeadDim, Sum<T>> (&acc)[kMTiles], Turn turn) {
    unrolled<kMTiles>([&](int m) { acc[m].fence_operand(); });
    turn.await();
    Mbarrier* previous = nullptr;
    KMajorDescriptor tokens = columns_of(at_.tokens()), weights = columns_of(at_.weights());
    const auto multiply_columns = [&](int k) {
      unrolled<kMTiles>([&](int m) {
        wgmma<T>(acc[m], tokens.advanced(m * pitch_ * SmemTile::kRowBytes).advanced(32 * k),
                 weights.advanced(32 * k));
      });
    };
#pragma unroll 1
    for (int step = 0; step < p_.steps; ++step) {
      at_.consumer_wait();
      warpgroup_arrive();
      multiply_columns(0);
      multiply_columns(1);
      warpgroup_commit_batch();
      warpgroup_wait<1>();
      if (step) previous->arrive_for_lanes();
      previous = &at_.stage().empty;
      at_.advance();
      multiply_columns(2);
      multiply_columns(3);
      warpgroup_commit_batch();
      tokens = columns_of(at_.tokens()), weights = columns_of(at_.weights());
    }
    turn.pass();
    warpgroup_wait();
    unrolled<kMTiles>([&](int m) { acc[m].fence_operand(); });
    previous->arrive_for_lanes();
  }

  template <class Turn>
  __device__ void multiply_and_scale(Head<T> (&heads)[kMTiles], float (&column_scales)[kHeadDim],
                                     Turn turn) {
    const TensorView<const float>& view = p_.scales.of_tokens;
    const float own_column = p_.scales.of_weights[unit_.head * kHeadDim + thread_in_group()];
    float of_rows[2 * kMTiles];
    unrolled<2 * kMTiles>(
        [&](int i) { of_rows[i] = view.data[token_of(p_, unit_, i) * view.strides[0]]; });
    warpgroup_sync();  // the last unit's column scales have been read
    Accumulator<kHeadDim, int> acc[kMTiles] = {};
    multiply(acc, turn);
    column_scales[thread_in_group()] = own_column;
    warpgroup_sync();
    const auto* pairs = reinterpret_cast<const float2*>(column_scales) + lane_part();
    unrolled<Head<T>::kQuads>([&](int quad) {
      const float2 two = pairs[4 * quad];
      unrolled<4 * kMTiles>([&](int i) {
        const int m = i / 4, at = 4 * quad + i % 4;
        heads[m].values[at] = acc[m][at] * of_rows[i / 2] * (i % 2 ? two.y : two.x);
      });
    });
  }

  // Each M tile's product for a step is scaled and added. One M tile leaves registers for two such
  // parts, so that the next is multiplied meanwhile. With one part, only the wait for the next
  // stage can overlap.
  template <class Turn>
  __device__ void multiply_blocks(Head<T> (&heads)[kMTiles], Turn turn) {
    constexpr int kPieces = kGroupSteps * kMTiles, kParts = 2 / kMTiles;
    GroupFactors<kMTiles> factors(p_, unit_);
    gemm::Fp8Promotion<kHeadDim> parts[kParts];
    unrolled<kMTiles>([&](int m) { heads[m].values = {}, heads[m].values.fence_operand(); });
    turn.await();
    if (kParts == 1) at_.consumer_wait();
#pragma unroll 1
    for (int first = 0; first < p_.steps; first += kGroupSteps) {
      Mbarrier* empty[2];
      KMajorDescriptor tokens = columns_of(at_.tokens()), weights = columns_of(at_.weights());
      const auto start = [&](int piece) {
        const int m = piece % kMTiles;
        if (kParts == 2) at_.consumer_wait();
        parts[piece % kParts].start([&](auto& part) {
          wgmma_tiles<T>(part, tokens.advanced(m * pitch_ * SmemTile::kRowBytes), weights, false);
        });
        if (m + 1 < kMTiles) return;
        empty[piece / kMTiles % 2] = &at_.stage().empty;
        at_.advance();
        tokens = columns_of(at_.tokens()), weights = columns_of(at_.weights());
        if (kParts == 1) at_.consumer_wait();
      };
      if (kParts == 2) start(0);
      unrolled<kPieces>([&](int piece) {
        const int step = piece / kMTiles, m = piece % kMTiles;
        const bool overlaps = kParts == 2 && piece + 1 < kPieces;
        if (kParts == 1 || overlaps) start(piece + kParts - 1);
        if (piece == 0) factors.begin_group(first);
        if (piece + 1 == kPieces && first + kGroupSteps == p_.steps) turn.pass();
        const auto own = factors.of(step, m);
        overlaps ? warpgroup_wait<1>() : warpgroup_wait();
        if (m + 1 == kMTiles) empty[step % 2]->arrive_for_lanes();
        parts[piece % kParts].add_to(heads[m].values.values, own);
      });
    }
  }

  const EncodeParams& p_;
  OperandPipeline& at_;
  const Unit unit_;
  const int pitch_;
};

}  // namespace tilewright::indexer
