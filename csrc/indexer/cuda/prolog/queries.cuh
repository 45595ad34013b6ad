// The queries of a block's units. A unit is a stage for each step of K, and then one with its
// cosines in place of the tokens, and its sines in place of the weights.
//
// Each consumer has one M tile of a double unit, and every second single unit.
#pragma once

#include "csrc/indexer/cuda/prolog/fold.cuh"
#include "csrc/indexer/cuda/prolog/product.cuh"

namespace tilewright::indexer {

struct QueryMemory {
  Stages stages;
  Mbarrier hadamard_full;
  Progress progress;
  alignas(8) float column_scales[kConsumers][kHeadDim];

  // For one whole warp.
  __device__ void init() {
    indexer::init(stages, kConsumers);
    progress.init();
    if (lane_index() == 0) hadamard_full.init(1);
  }
};

constexpr int kPipelineRows = 6 * (2 * kMTileRows + kHeadDim);
constexpr int kQueryRows = kPipelineRows + 2 * kHeadDim;

__device__ __forceinline__ SmemTile hadamard_smem() { return smem_base().below(kPipelineRows); }

template <class T>
__device__ __forceinline__ void load_queries(const EncodeParams& p, QueryMemory& memory) {
  const Schedule schedule(p);
  const int pitch = m_tile_pitch(p.plan), units = schedule.size();
  OperandPipeline at(memory.stages, p.pipeline);
  for (int n = 0; n < units; ++n, at.advance()) {
    const Unit unit = schedule[n];
    const Tile first = unit.m_tile(p, 0), second = unit.m_tile(p, 1);
#pragma unroll 1
    for (int step = 0; step < p.steps; ++step, at.advance()) {
      const int k = step * (kStageBytes / sizeof(T));
      Mbarrier& full = at.producer_acquire(unit.m_tiles * p.plan.rows + kHeadDim);
      if (elect_one()) {
        tma_load(at.weights(), p.weights, Coord3{0, unit.head * kHeadDim, k}, full);
        tma_load(at.tokens(), p.q_norm, Coord3{0, first.first_token, k}, full);
        if (unit.m_tiles == 2) {
          tma_load(at.tokens().below(pitch), p.q_norm, Coord3{0, second.first_token, k}, full);
        }
      }
    }
    if (p.mixes_queries && n == 0 && elect_one()) {
      load_hadamard(hadamard_smem(), p.hadamard, 0, memory.hadamard_full);
    }
    const AngleCopier<T> angles(p.rope, first, second, unit.m_tiles);
    Mbarrier& full = at.Pipeline::producer_acquire();
    angles.copy(0, p.plan.rows, at.tokens(), at.weights());
    if (unit.m_tiles == 2) {
      angles.copy(1, p.plan.rows, at.tokens().below(pitch), at.weights().below(pitch));
    }
    cp_async_hold(full);
    full.arrive_as_warp();
  }
}

template <class T, bool kNeox>
class QueryConsumer {
 public:
  __device__ QueryConsumer(const EncodeParams& p, QueryMemory& memory, int consumer)
      : p_(p), memory_(memory), consumer_(consumer), at_(memory.stages, p.pipeline) {}

  __device__ void run() {
    const Schedule schedule(p_);
    const int units = schedule.size();
#pragma unroll 1
    for (int n = 0; n < units; ++n) {
      const Unit unit = schedule[n];
      if (unit.m_tiles == 2 || n % kConsumers == consumer_) {
        encode(unit, unit.m_tiles == 2 ? consumer_ : 0);
      } else {
        pass_unit();
      }
      if constexpr (!kIsInt8<T>) memory_.progress.report(units - 1 - n);
    }
  }

 private:
  __device__ void encode(Unit unit, int m_tile) {
    Head<T> head;
    Product<T>(p_, at_, unit, m_tile).into(head, memory_.column_scales[consumer_]);
    Angles<T, kNeox> cos, sin;
    at_.consumer_wait();
    cos.load(at_.tokens().below(m_tile * m_tile_pitch(p_.plan)), p_.rope.cos.is_wide);
    sin.load(at_.weights().below(m_tile * m_tile_pitch(p_.plan)), p_.rope.cos.is_wide);
    fence_async_proxy();  // or the arrival can overtake loads that are queued behind stores
    release();

    head.template round<0, kRope>();
    // Mixing rounds the others, and so does quantising to int8.
    if (!kIsInt8<T> && !p_.mixes_queries) head.template round<kRope, kHeadDim>();
    head.rotate(cos, sin);
    if (p_.mixes_queries) {
      memory_.hadamard_full.wait(0);
      head.mix({uint32_t(uniform(hadamard_smem().address))});
    }
    store(unit.m_tile(p_, m_tile), unit.head, head);
  }

  __device__ void pass_unit() {
#pragma unroll 1
    for (int step = 0; step <= p_.steps; ++step) at_.consumer_wait(), release();
  }

  __device__ void release() {
    at_.stage().empty.arrive_as_warp();
    at_.advance();
  }

  __device__ void store(Tile tile, uint32_t head_index, Head<T>& head) const {
    const auto row = [&](int half) {
      return Row{uint32_t(tile.first_token + m_tile_row(half)), head_index};
    };
    const int own_half = lane_part() % 2;
    const bool is_owned = tile.owns(m_tile_row(own_half));
    const Quantiser<T> own = head.quantiser(p_, is_owned);
    if (is_owned && lane_part() < 2) {
      row(own_half).template scale<decltype(own.scale)>(p_.queries) = own.scale;
    }
    unrolled<2>([&](int half) {
      uint8_t* codes = row(half).codes(p_.queries);
      head.for_vectors(half, of_row(half, own.gain), p_.mixes_queries,
                       [&](int column, auto vector) {
                         store_vector(codes + column, vector, tile.owns(m_tile_row(half)));
                       });
    });
  }

  const EncodeParams& p_;
  QueryMemory& memory_;
  const int consumer_;
  OperandPipeline at_;
};

}  // namespace tilewright::indexer
