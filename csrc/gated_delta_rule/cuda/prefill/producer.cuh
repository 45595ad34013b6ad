// A producer is the warp that owns one stage. It walks the block's units, brings every fourth
// chunk, and writes out what the state left of the one before. A helper's producers bring only q, k
// and the gates.
#pragma once

#include "csrc/common/cuda/ptx/ld_st.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/gates.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/state_tile.cuh"

namespace tilewright::gated_delta_rule::prefill {

template <class T, class Blocks, bool kOutputs, class P>
class Producer {
  static constexpr bool kIsNormed = kNormsOutputs<Blocks, P>;
  static constexpr int kKeyBytes = (kOutputs ? 4 : 2) * kTileBytes;
  static constexpr int kSolutionBytes = kSolutionParts<kOutputs> * kTileBytes + kFactorBytes<T>;

 public:
  __device__ Producer(const P& p, Stage* stages)
      : p_(p),
        pipeline_(stages, warp_in_group()),
        stage_(pipeline_.stage()),
        tiles_(pipeline_.index()),
        solves_(Blocks::is_solved_here(pipeline_.index())) {}

  // Clusters take units in turn, forwards and then backwards, which evens out a list sorted by
  // length.
  __device__ void run() {
    const int cuts = Unit::count_cuts(p_);
    const int clusters = __clusterGridDimInClusters().x, own = __clusterIdx().x;
    int chunks_before = 0;
    bool forwards = true;
    for (int first = 0;; first += clusters, forwards = !forwards) {
      const int number = first + (forwards ? own : clusters - 1 - own);
      if (number >= Unit::count(p_, unhoisted(cuts))) break;
      const Unit unit(p_, number, cuts);
      if (unit.exists) chunks_before += walk(unit, (pipeline_.index() - chunks_before) & 3);
    }
    if (kOutputs && p_.bounds.data && !p_.is_before_join) clear_outside_sequences();
    await_stage();
    if (elect_one()) stage_.chunk.is_end = true;
    stage_.full.arrive();
    store_outputs();
    if (elect_one()) tma_store_wait<0>();
    if (pipeline_.phase() && solves_)
      stage_.released.wait(pipeline_.phase() - 1);  // the other blocks' last arrivals
  }

 private:
  __device__ static bool writes() { return kOutputs && !Blocks::is_helper(); }

  // Loads every fourth chunk from `first` on, and returns how many the unit has.
  __device__ int walk(const Unit& unit, int first) {
    if (writes() && unit.row < 0) clear(unit.batch, unit.begin, unit.end, unit.head, own_column());
    const StateRoute route = unit.route(p_);
    const int ahead = kOutputs && route.source.is_mapped(p_);
    const int chunks = max(ahead + ceil_div(unit.length(), kChunk), 1);
    for (int i = first; i < chunks; i += kStages, pipeline_.advance()) {
      const int offset = (i - ahead) * kChunk;
      Chunk chunk = {i < ahead ? 0 : min(unit.length() - offset, kChunk), i == chunks - 1};
      const int token = unit.begin + offset;
      if (!chunk.tokens) {
        load_state(route, chunk);
      } else if constexpr (kIsNet<P>) {
        chunk.is_last |= token + chunk.tokens == unit.checkpoint.token;
        load_tokens(unit, unit.route_of_chunk(route, token, chunk.tokens), chunk, token);
      } else {
        load_tokens(unit, route, chunk, token);
      }
    }
    return chunks;
  }

  __device__ void load_state(const StateRoute& route, Chunk chunk) {
    const bool copies = writes() && elect_one() && route.source.is_mapped(p_);
    await_stage();
    if (copies) {
      for_each_smem_tile(p_, route.source, route.head,
                         [&](const CUtensorMap& map, Coord4 at, int i) {
                           tma_load(tiles_.state(i), map, at, stage_.full);
                         });
    }
    if (elect_one()) stage_.chunk = chunk, stage_.route = route;
    stage_.full.arrive_and_expect_tx(copies ? kSmemTilesOfState * kTileBytes : 0);
    if (elect_one()) stage_.ready.arrive();
    store_outputs();
    left_ = chunk;
  }

  __device__ void load_tokens(const Unit& unit, const StateRoute& route, Chunk chunk, int token) {
    const Coord4 keys = {unit.batch, token, unit.key_head, own_column()};
    const Coord4 values = {unit.batch, token, unit.head, own_column()};
    const bool is_whole = copies_whole(chunk, token);
    const bool is_early =
        is_whole && !pipeline_.phase();  // the stage is free, so the gates must not delay it
    if (is_early && elect_one()) copy_keys(keys, stage_.full);
    ChunkGates<T> gates;
    if (solves_) gates.read(p_, unit, token, chunk.tokens);
    if constexpr (kIsNormed) {
      if (elect_one()) tma_prefetch(p_.v_map, values), tma_prefetch(p_.z_map, values);
    }

    await_stage();
    if (is_whole && !is_early && elect_one()) copy_keys(keys, stage_.full);
    if (!is_whole) store_outputs(), load_tail(keys, values, chunk.tokens);
    if (solves_) gates.write(stage_, p_.scale);
    if (elect_one()) stage_.chunk = chunk, stage_.route = route;
    stage_.full.arrive_and_expect_tx(is_whole && elect_one() ? kKeyBytes : 0);

    if (is_whole) store_outputs();
    if (elect_one()) {
      const int value_bytes = is_whole ? copy_values(values, stage_.ready) : 0;
      stage_.ready.arrive_and_expect_tx(value_bytes + (solves_ ? 0 : kSolutionBytes));
    }
    left_ = chunk, outputs_ = values;
  }

  // Past the end of a tensor, TMA reads zeros and writes nothing.
  __device__ bool copies_whole(Chunk chunk, int token) const {
    return chunk.tokens == kChunk || (chunk.tokens && token + chunk.tokens == p_.tokens);
  }

  __device__ void copy_keys(Coord4 at, Mbarrier& barrier) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      at.column = 64 * half;
      tma_load(tiles_.k(half), p_.k_map, at, barrier);
      if (kOutputs) tma_load(tiles_.q(half), p_.q_map, at, barrier);
    }
  }

  // Returns the bytes that are on their way.
  __device__ int copy_values(Coord4 at, Mbarrier& barrier) const {
    if (Blocks::is_helper()) return 0;
    if (kOutputs) tma_store_wait<0>();
    tma_load(tiles_.v(), p_.v_map, at, barrier);
    return kTileBytes;
  }

  // The rows past a short chunk's end belong to another sequence, and may hold anything.
  __device__ void load_tail(Coord4 keys, Coord4 values, int tokens) {
    if (elect_one()) {
      copy_keys(keys, stage_.tail_full);
      stage_.tail_full.arrive_and_expect_tx(kKeyBytes + copy_values(values, stage_.tail_full));
    }
    stage_.tail_full.wait(tails_++);
    const int lane = lane_index(unhoisted(threadIdx.x));
#pragma unroll 1
    for (int row = tokens + lane / 8; row < kChunk; row += 4) {
#pragma unroll
      for (int tile = 0; tile < StageTiles::kCount; ++tile) {
        store_shared(tiles_.first.below(tile * kChunk).vector(row, lane % 8), {});
      }
    }
    fence_async_proxy();
  }

  // Waits until the places of q and k are free.
  __device__ void await_stage() const {
    if (!pipeline_.phase()) return;
    stage_.ready.wait(pipeline_.phase() - 1);
    if (!Blocks::is_helper()) pipeline_.producer_acquire();
    if (kIsNormed && elect_one()) {
      stage_.outputs = {outputs_.row, outputs_.head, left_.tokens};
      stage_.outputs_full.publish_in(pipeline_.index() % kPair);
    }
    if (writes() && left_.is_last) store_state();
  }

  __device__ void store_state() const {
    fence_async_proxy();
    if (elect_one()) {
#pragma unroll 1
      for (const StateRow& target : stage_.route.targets) {
        if (!target.is_mapped(p_)) continue;
        for_each_smem_tile(
            p_, target, stage_.route.head,
            [&](const CUtensorMap& map, Coord4 at, int i) { tma_store(map, at, tiles_.state(i)); });
      }
      tma_store_wait<0>();
    }
    __syncwarp();
  }

  // TMA may still be reading them when this returns. If they are normed, it waits for that instead.
  __device__ void store_outputs() const {
    if (!writes()) return;
    if constexpr (kIsNormed) {
      if (pipeline_.phase()) stage_.outputs_empty.wait(pipeline_.phase() - 1);
      return;
    }
    if (!copies_whole(left_, outputs_.row)) return write_rows(left_.tokens);
    fence_async_proxy();
    if (elect_one()) tma_store(p_.o_map, outputs_, tiles_.v());
  }

  // Eight lanes to a row.
  __device__ uint16_t* output_vector(int batch, int token, int head, int column) const {
    return static_cast<uint16_t*>(p_.o.data) + offset_of(p_.o, batch, token, head) + column +
           lane_index() % 8 * 8;
  }

  __device__ void write_rows(int rows) const {
    const int lane = lane_index(unhoisted(threadIdx.x));
#pragma unroll 2
    for (int row = lane / 8; row < rows; row += 4) {
      store_vector(output_vector(outputs_.batch, outputs_.row + row, outputs_.head, own_column()),
                   load_shared(tiles_.v().vector(row, lane % 8)));
    }
    __syncwarp();
  }

  // All four producers together write zeros to some rows of the outputs.
  __device__ void clear(int batch, int begin, int end, int head, int column) const {
#pragma unroll 1
    for (int token = begin + thread_in_group() / 8; token < end; token += 16) {
      store_vector(output_vector(batch, token, head, column), {});
    }
  }

  __device__ void clear_outside_sequences() const {
    const int begin = bound(p_, 0), end = bound(p_, p_.sequences);
#pragma unroll 1
    for (int tile = blockIdx.x; tile < 2 * p_.heads; tile += gridDim.x) {
      clear(0, 0, begin, tile / 2, tile % 2 * kColumns);
      clear(0, end, p_.tokens, tile / 2, tile % 2 * kColumns);
    }
  }

  const P& p_;
  Pipeline<OneStageState, Stage> pipeline_;
  Stage& stage_;
  const StageTiles tiles_;
  const bool solves_;
  int tails_ = 0;
  Chunk left_ = {};      // in the stage
  Coord4 outputs_ = {};  // of that chunk
};

}  // namespace tilewright::gated_delta_rule::prefill
