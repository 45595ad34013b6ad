// The queries of a block's units. A unit is a stage for each step of K, and then one with its
// cosines in place of the tokens, and its sines in place of the weights.
//
// Each consumer has every second unit. They take turns at the pipeline, so that one encodes its
// result while the other multiplies.
#pragma once

#include "csrc/indexer/cuda/prolog/head.cuh"
#include "csrc/indexer/cuda/prolog/schedule.cuh"

namespace tilewright::indexer {

struct QueryMemory {
  Stages stages;
  Mbarrier hadamard_full;
  Mbarrier turns[kConsumers];  // the other consumer has asked for the last MMA of its unit
  alignas(8) float column_scales[kConsumers][kHeadDim];

  // For one whole warp.
  __device__ void init() {
    indexer::init(stages, 1);
    if (lane_index() < kConsumers) turns[lane_index()].init(kWarpgroupSize);
    if (lane_index() == 0) hadamard_full.init(1);
  }
};

constexpr int kPipelineRows = 6 * (2 * kMTileRows + kHeadDim);
constexpr int kQueryRows = kPipelineRows + 2 * kHeadDim;

__device__ __forceinline__ SmemTile hadamard_smem() { return smem_base().below(kPipelineRows); }

// From the start of one M tile of a stage to that of the next.
__host__ __device__ inline int m_tile_pitch(const QueryPlan& plan) {
  return round_up(plan.rows, 8);
}

__device__ __forceinline__ Tile m_tile_of(const EncodeParams& p, Unit unit, int m_tile) {
  return Tile(unit.first_m_tile + m_tile, p.plan.rows, p.tokens);
}

template <bool kMixes>
__device__ __forceinline__ void load_queries(const EncodeParams& p, QueryMemory& memory) {
  const Schedule schedule(p);
  OperandPipeline at(memory.stages, p.pipeline);
  for (int n = 0; schedule.has(n); ++n) {
    const Unit unit = schedule[n];
    const int rows = unit.m_tiles * p.plan.rows;
    const int tokens[] = {m_tile_of(p, unit, 0).first_token, m_tile_of(p, unit, 1).first_token};
    const auto copy_m_tiles = [&](SmemTile target, const CUtensorMap& map, int first_k,
                                  Mbarrier& full) {
      tma_load(target, map, Coord3{0, tokens[0], first_k}, full);
      if (unit.m_tiles == 1) return;
      tma_load(target.below(m_tile_pitch(p.plan)), map, Coord3{0, tokens[1], first_k}, full);
    };
#pragma unroll 1
    for (int step = 0; step < p.steps; ++step, at.advance()) {
      const int first_k = step * kStageBytes;
      Mbarrier& full = at.producer_acquire(rows + kHeadDim);
      if (elect_one()) {
        tma_load(at.weights(), p.weights, Coord3{0, unit.head * kHeadDim, first_k}, full);
        copy_m_tiles(at.tokens(), p.q_norm, first_k, full);
      }
    }
    Mbarrier& full = at.producer_acquire(2 * rows);
    if (elect_one()) {
      copy_m_tiles(at.tokens(), p.cos, 0, full);
      copy_m_tiles(at.weights(), p.sin, 0, full);
    }
    at.advance();
    if (kMixes && n == 0 && elect_one()) {
      load_hadamard(hadamard_smem(), p.hadamard, 0, memory.hadamard_full);
    }
  }
}

template <bool kNeox, bool kMixes>
class QueryConsumer {
 public:
  __device__ QueryConsumer(const EncodeParams& p, QueryMemory& memory, int consumer)
      : p_(p), memory_(memory), consumer_(consumer), at_(memory.stages, p.pipeline) {}

  __device__ void run() {
    const Schedule schedule(p_);
    for (int n = consumer_; schedule.has(n); n += kConsumers) {
      if (n) at_.skip(p_.steps + 1);
      const Unit unit = schedule[n];
      if (unit.m_tiles == 1) {
        encode<1>(n, unit);
      } else {
        encode<2>(n, unit);
      }
    }
  }

 private:
  template <int kMTiles>
  __device__ void encode(int n, Unit unit) {
    Head heads[kMTiles];
    project(n, unit, heads);
    Angles cos[kMTiles], sin[kMTiles];
    load_angles(heads, cos, sin);
    heads[0].template rotate<kNeox>(cos[0], sin[0]);

    // While one M tile is mixed, the other is rotated or stored.
    Accumulator<kHeadDim> mixed;
    const SmemTile matrix = {uint32_t(uniform(hadamard_smem().address))};
    if constexpr (kMixes) memory_.hadamard_full.wait(0);
#pragma unroll
    for (int m = 0; m < kMTiles; ++m) {
      if constexpr (kMixes) heads[m].begin_mix(mixed, matrix);
      if constexpr (kMTiles == 2) {
        if (m == 0) heads[1].fence_operand(), heads[1].template rotate<kNeox>(cos[1], sin[1]);
        if (m == 1) heads[0].fence_operand(), store(m_tile_of(p_, unit, 0), unit.head, heads[0]);
        heads[1 - m].fence_operand();
      }
      kMixes ? heads[m].end_mix(mixed) : heads[m].gather_vectors();
    }
    store(m_tile_of(p_, unit, kMTiles - 1), unit.head, heads[kMTiles - 1]);
  }

  // The scaled product of the block's `n`-th unit.
  template <int kMTiles>
  __device__ void project(int n, Unit unit, Head (&heads)[kMTiles]) {
    const int column = thread_in_group();
    const float column_scale = p_.column_scales[unit.head * kHeadDim + column];
    float token_scales[kMTiles][2];
#pragma unroll
    for (int i = 0; i < 2 * kMTiles; ++i) {
      const Tile tile = m_tile_of(p_, unit, i / 2);
      const int token = tile.first_token + min(m_tile_row(i % 2), tile.rows - 1);
      token_scales[i / 2][i % 2] = p_.token_scales.data[token * p_.token_scales.strides[0]];
    }
    warpgroup_sync();  // the last unit's column scales have been read

    Accumulator<128, int> acc[kMTiles] = {};
#pragma unroll
    for (int m = 0; m < kMTiles; ++m) acc[m].fence_operand();
    if (n) memory_.turns[consumer_].wait((n - 1) / kConsumers);
    multiply_unit(acc);

    memory_.column_scales[consumer_][column] = column_scale;
    warpgroup_sync();
    const auto* pairs =
        reinterpret_cast<const float2*>(memory_.column_scales[consumer_]) + lane_part();
#pragma unroll
    for (int b = 0; b < Head::kBlocks; ++b) {
      const float2 column_scales[] = {pairs[8 * b], pairs[8 * b + 4]};
#pragma unroll
      for (int m = 0; m < kMTiles; ++m) {
        heads[m].scale(b, acc[m], token_scales[m], column_scales);
      }
    }
  }

  // Only this consumer feeds the tensor cores now, so the bookkeeping goes between a stage's MMAs.
  template <int kMTiles>
  __device__ void multiply_unit(Accumulator<128, int> (&acc)[kMTiles]) {
    Mbarrier* previous = nullptr;
    const int pitch = uniform(m_tile_pitch(p_.plan));
    KMajorDescriptor tokens = columns_of(at_.tokens()), weights = columns_of(at_.weights());
    const auto multiply_columns = [&](int k) {
#pragma unroll
      for (int m = 0; m < kMTiles; ++m) {
        wgmma<int8_t>(acc[m], tokens.advanced(m * pitch * SmemTile::kRowBytes).advanced(32 * k),
                      weights.advanced(32 * k));
      }
    };
#pragma unroll 1
    for (int step = 0; step < p_.steps; ++step) {
      at_.consumer_wait();
      warpgroup_arrive();
      multiply_columns(0);
      multiply_columns(1);
      warpgroup_commit_batch();
      warpgroup_wait<1>();
      if (step) previous->arrive_as_warp();
      previous = &at_.stage().empty;
      at_.advance();
      multiply_columns(2);
      multiply_columns(3);
      warpgroup_commit_batch();
      tokens = columns_of(at_.tokens()), weights = columns_of(at_.weights());
    }
    // Until the angles land, the other consumer could not tell their stage's next phase from its
    // last.
    at_.consumer_wait();
    memory_.turns[1 - consumer_].arrive();
    warpgroup_wait();
#pragma unroll
    for (int m = 0; m < kMTiles; ++m) acc[m].fence_operand();
    previous->arrive_as_warp();
  }

  template <int kMTiles>
  __device__ void load_angles(Head (&heads)[kMTiles], Angles (&cos)[kMTiles],
                              Angles (&sin)[kMTiles]) {
#pragma unroll
    for (int m = 0; m < kMTiles; ++m) {
      heads[m].fence_operand();  // there is no room for the angles beside the accumulators
      cos[m].load(at_.tokens().below(m * m_tile_pitch(p_.plan)));
      sin[m].load(at_.weights().below(m * m_tile_pitch(p_.plan)));
    }
    fence_async_proxy();  // or the arrival can overtake loads that are queued behind stores
    at_.stage().empty.arrive_as_warp();
    at_.advance();
  }

  __device__ void store(Tile tile, int head_index, const Head& head) const {
    const int own_row = m_tile_row(lane_part() % 2);
    const Quantiser own = head.quantiser(tile.owns(own_row));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int8_t* row = place(p_.q, tile.first_token + m_tile_row(half), head_index);
      head.store_codes(half, of_row(half, own.gain), row, tile.owns(m_tile_row(half)));
    }
    if (tile.owns(own_row) && lane_part() < 2) {
      *place(p_.q_scale, tile.first_token + own_row, head_index) = own.scale;
    }
  }

  template <class T>
  __device__ static T* place(const TensorView<T>& tensor, int token, int head) {
    return tensor.data + token * tensor.strides[0] + head * tensor.strides[1];
  }

  const EncodeParams& p_;
  QueryMemory& memory_;
  const int consumer_;
  OperandPipeline at_;
};

}  // namespace tilewright::indexer
