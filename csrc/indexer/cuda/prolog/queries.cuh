// The queries of a block's units. A unit is a stage for each step of K, and then one with its
// cosines in place of the tokens, and its sines in place of the weights.
//
// Each consumer has every second unit. They take turns at the pipeline, so that one encodes its
// result while the other multiplies. Or each has a pipeline of its own, and they do not wait for
// each other.
#pragma once

#include "csrc/indexer/cuda/prolog/fold.cuh"
#include "csrc/indexer/cuda/prolog/product.cuh"

namespace tilewright::indexer {

struct QueryMemory {
  Stages stages;
  Mbarrier hadamard_full;
  Mbarrier turns[kConsumers];  // the other consumer has asked for the last MMA of its unit
  Progress progress[kConsumers];
  alignas(8) float column_scales[kConsumers][kHeadDim];

  // For all warps.
  __device__ void init() {
    indexer::init(stages, kWarpgroupSize);
    const int warp = uniform(warp_index());
    if (!elect_one()) return;
    if (warp < Progress::kBarriers) {
      unrolled<kConsumers>([&](int i) { progress[i].init(warp); });
    } else if (warp == Progress::kBarriers) {
      unrolled<kConsumers>([&](int i) { turns[i].init(kWarpgroupSize); });
      hadamard_full.init(1);
    }
  }
};

constexpr int kPipelineRows = 6 * (2 * kMTileRows + kHeadDim);
constexpr int kQueryRows = kPipelineRows + 2 * kHeadDim;

__device__ __forceinline__ SmemTile hadamard_smem() { return smem_base().below(kPipelineRows); }

template <class T, bool kMixes>
__device__ __forceinline__ void load_queries(const EncodeParams& p, QueryMemory& memory,
                                             int pipeline) {
  const Schedule schedule(p);
  const int pitch = m_tile_pitch(p.plan);
  OperandPipeline at(memory.stages, p.pipeline, pipeline);
  for (int n = pipeline; schedule.has(n); n += p.plan.pipelines, at.advance()) {
    const Unit unit = schedule[n];
    const Tile first = unit.m_tile(p, 0), second = unit.m_tile(p, 1);
    const AngleCopier<T> angles[] = {{p, first}, {p, second}};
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
    if (kMixes && n == 0 && elect_one()) {
      load_hadamard(hadamard_smem(), p.hadamard, 0, memory.hadamard_full);
    }
    Mbarrier& full = at.Pipeline::producer_acquire();
    angles[0].start(at.tokens(), at.weights(), full);
    if (unit.m_tiles == 2)
      angles[1].start(at.tokens().below(pitch), at.weights().below(pitch), full);
    full.arrive();
  }
}

template <class T, bool kNeox, bool kMixes>
class QueryConsumer {
 public:
  __device__ QueryConsumer(const EncodeParams& p, QueryMemory& memory, int consumer)
      : p_(p),
        memory_(memory),
        consumer_(consumer),
        at_(memory.stages, p.pipeline, consumer * (p.plan.pipelines - 1)) {}

  __device__ void run() {
    const Schedule schedule(p_);
    for (int n = consumer_; schedule.has(n); n += kConsumers) {
      if (n && takes_turns()) at_.skip(p_.steps + 1);
      const Unit unit = schedule[n];
      unit.m_tiles == 1 ? encode<1>(n, unit) : encode<2>(n, unit);
    }
  }

 private:
  __device__ bool takes_turns() const { return p_.plan.pipelines == 1; }

  // At the pipeline, for the block's `n`-th unit.
  struct Turn {
    const QueryConsumer& own;
    int n;

    __device__ void await() const {
      if (n && own.takes_turns()) own.memory_.turns[own.consumer_].wait((n - 1) / kConsumers);
    }

    // Until the angles land, the other consumer could not tell their stage's next phase from its
    // last.
    __device__ void pass() const {
      own.at_.consumer_wait();
      if (own.takes_turns()) own.memory_.turns[1 - own.consumer_].arrive();
    }
  };

  template <int kMTiles>
  __device__ void encode(int n, Unit unit) {
    Head<T> heads[kMTiles];
    Product<T, kMTiles>(p_, at_, unit)
        .into(heads, memory_.column_scales[consumer_], Turn{*this, n});
    unrolled<kMTiles>([&](int m) { heads[m].values.fence_operand(); });
    // There are no registers for the angles of both M tiles.
    if constexpr (kMTiles == 2) rotate(heads[0], angles_at(0)), heads[0].values.fence_operand();
    const Angles<T, kNeox> last = angles_at((kMTiles - 1) * m_tile_pitch(p_.plan));
    fence_async_proxy();  // or the arrival can overtake loads that are queued behind stores
    at_.stage().empty.arrive();
    at_.advance();
    if constexpr (kMTiles == 1) rotate(heads[0], last);

    // While one M tile is mixed, the other is rotated or stored.
    const SmemTile matrix = {uint32_t(uniform(hadamard_smem().address))};
    if constexpr (kMixes) memory_.hadamard_full.wait(0);
    unrolled<kMTiles>([&](int m) {
      Accumulator<kHeadDim> mixed;
      if constexpr (kMixes) heads[m].begin_mix(mixed, matrix);
      if constexpr (kMTiles == 2) {
        heads[1 - m].values.fence_operand();
        m == 0 ? rotate(heads[1], last) : store(unit, 0, heads[0], [] {});
        if (m == 0) heads[1].values.fence_operand();
      }
      if constexpr (kMixes) heads[m].end_mix(mixed);
    });
    store(unit, kMTiles - 1, heads[kMTiles - 1], [&] {
      if constexpr (!kIsInt8<T>) memory_.progress[consumer_].report(Schedule(p_), n);
    });
  }

  __device__ Angles<T, kNeox> angles_at(int row) const {
    return load_angles<T, kNeox>(p_, at_.tokens().below(row), at_.weights().below(row));
  }

  // Mixing rounds the columns past the rotated ones, and so does quantising to int8.
  __device__ static void rotate(Head<T>& head, const Angles<T, kNeox>& angles) {
    head.template round<0, kMixes || kIsInt8<T> ? kRope : kHeadDim>();
    head.rotate(angles);
  }

  template <class AfterScales>
  __device__ void store(Unit unit, int m_tile, Head<T>& head, AfterScales after_scales) const {
    const Tile tile = unit.m_tile(p_, m_tile);
    const auto row = [&](int half) {
      return Row{uint32_t(tile.first_token + m_tile_row(half)), uint32_t(unit.head)};
    };
    const int own_half = lane_part() % 2;
    const bool is_owned = tile.owns(m_tile_row(own_half));
    const Quantiser<T> own = head.quantiser(p_, is_owned);
    if (is_owned && lane_part() < 2) {
      row(own_half).template scale<decltype(own.scale)>(p_.queries) = own.scale;
    }
    after_scales();
    unrolled<2>([&](int half) {
      uint8_t* codes = row(half).codes(p_.queries);
      head.for_vectors(half, of_row(half, own.gain), kMixes, [&](int column, auto vector) {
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
