// A loader is the warp that owns one stage. It walks the block's units, brings every fourth chunk,
// and writes out what the state left of the one before. A helper's loaders bring only q, k and the
// gates.
#pragma once

#include "csrc/common/cuda/memory.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/gates.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/slab.cuh"

namespace tilewright::gated_delta_rule::prefill {

template <class T, class Blocks, bool kOutputs>
class Loader {
  static constexpr int kKeyBytes = (kOutputs ? 4 : 2) * kPanelBytes;
  static constexpr int kSolutionBytes = kSolutionParts<kOutputs> * kPanelBytes + kFactorBytes<T>;

 public:
  __device__ Loader(const PrefillParams& p, Stage* stages)
      : p_(p),
        warp_(warp_in_group()),
        stage_(stages[warp_]),
        panels_(warp_),
        solves_(Blocks::is_solved_here(warp_)) {}

  // Clusters take units in turn, forwards and then backwards, which evens out a list sorted by
  // length.
  __device__ void run() {
    const int units = Unit::count(p_), clusters = __clusterGridDimInClusters().x,
              own = __clusterIdx().x;
    int chunks_before = 0;
    bool forwards = true;
    for (int first = 0; first < units; first += clusters, forwards = !forwards) {
      const int number = first + (forwards ? own : clusters - 1 - own);
      if (number >= units) break;
      const Unit unit(p_, number);
      if (unit.exists) chunks_before += walk(unit, (warp_ - chunks_before) & 3);
    }
    if (kOutputs && p_.bounds.data && !p_.is_before_join) clear_outside_sequences();
    await_stage();
    store_outputs();
    if (is_elected()) await_store_sources<0>(), stage_.chunk.is_end = true;
    stage_.landed.arrive();
    if (uses_ && solves_) stage_.released.wait(uses_ - 1);  // the other blocks' last arrivals
  }

 private:
  __device__ static bool writes() { return kOutputs && !Blocks::is_helper(); }

  // Loads every fourth chunk from `first` on, and returns how many the unit has.
  __device__ int walk(const Unit& unit, int first) {
    if (writes() && unit.row < 0) clear(unit.batch, unit.begin, unit.end, unit.head, own_column());
    const StateRoute route = unit.route(p_);
    const int ahead = kOutputs && route.source.is_mapped(p_);
    const int chunks = max(ahead + ceil_div(unit.length(), kChunk), 1);
    for (int i = first; i < chunks; i += kStages, ++uses_) {
      const int offset = (i - ahead) * kChunk;
      const Chunk chunk = {i < ahead ? 0 : min(unit.length() - offset, kChunk), i == chunks - 1};
      if (chunk.tokens) {
        load_tokens(unit, route, chunk, unit.begin + offset);
      } else {
        load_state(route, chunk);
      }
    }
    return chunks;
  }

  __device__ void load_state(const StateRoute& route, Chunk chunk) {
    const bool copies = writes() && is_elected() && route.source.is_mapped(p_);
    await_stage();
    store_outputs();
    if (copies) {
      for_each_panel(p_, route.source, route.head, [&](const CUtensorMap& map, Corner at, int i) {
        copy_panel(panels_.state(i), map, at, stage_.landed);
      });
    }
    if (is_elected()) stage_.chunk = chunk, stage_.route = route;
    stage_.landed.arrive_expecting(copies ? kSlabPanels * kPanelBytes : 0);
    if (is_elected()) stage_.ready.arrive();
    left_ = chunk;
  }

  __device__ void load_tokens(const Unit& unit, const StateRoute& route, Chunk chunk, int token) {
    const Corner keys = {unit.batch, token, unit.key_head, own_column()};
    const Corner values = {unit.batch, token, unit.head, own_column()};
    const bool is_whole = copies_whole(chunk, token);
    const bool is_early = is_whole && !uses_;  // the stage is free, so the gates must not delay it
    if (is_early && is_elected()) copy_keys(keys, stage_.landed);
    ChunkGates<T> gates;
    if (solves_) gates.read(p_, unit, token, chunk.tokens);

    await_stage();
    if (is_whole && !is_early && is_elected()) copy_keys(keys, stage_.landed);
    if (!is_whole) store_outputs(), load_tail(keys, values, chunk.tokens);
    if (solves_) gates.write(stage_, p_.scale);
    if (is_elected()) stage_.chunk = chunk, stage_.route = route;
    stage_.landed.arrive_expecting(is_whole && is_elected() ? kKeyBytes : 0);

    if (is_whole) store_outputs();
    if (is_elected()) {
      const int value_bytes = is_whole ? copy_values(values, stage_.ready) : 0;
      stage_.ready.arrive_expecting(value_bytes + (solves_ ? 0 : kSolutionBytes));
    }
    left_ = chunk, outputs_ = values;
  }

  // Past the end of a tensor, the copy engine reads zeros and writes nothing.
  __device__ bool copies_whole(Chunk chunk, int token) const {
    return chunk.tokens == kChunk || (chunk.tokens && token + chunk.tokens == p_.tokens);
  }

  __device__ void copy_keys(Corner at, Barrier& barrier) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      at.column = 64 * half;
      copy_panel(panels_.k(half), p_.k_map, at, barrier);
      if (kOutputs) copy_panel(panels_.q(half), p_.q_map, at, barrier);
    }
  }

  // Returns the bytes that are on their way.
  __device__ int copy_values(Corner at, Barrier& barrier) const {
    if (Blocks::is_helper()) return 0;
    if (kOutputs) await_store_sources<0>();
    copy_panel(panels_.v(), p_.v_map, at, barrier);
    return kPanelBytes;
  }

  // The rows past a short chunk's end belong to another sequence, and may hold anything.
  __device__ void load_tail(Corner keys, Corner values, int tokens) {
    if (is_elected()) {
      copy_keys(keys, stage_.tail_landed);
      stage_.tail_landed.arrive_expecting(kKeyBytes + copy_values(values, stage_.tail_landed));
    }
    stage_.tail_landed.wait(tails_++);
#pragma unroll 1
    for (int row = tokens + lane_index() / 8; row < kChunk; row += 4) {
#pragma unroll
      for (int panel = 0; panel < StagePanels::kCount; ++panel) {
        store_shared(panels_.first.below(panel * kChunk).vector(row, lane_index() % 8), {});
      }
    }
    fence_async_proxy();
  }

  // Waits until the places of q and k are free.
  __device__ void await_stage() const {
    if (!uses_) return;
    stage_.ready.wait(uses_ - 1);
    if (!Blocks::is_helper()) stage_.drained.wait(uses_ - 1);
    if (writes() && left_.is_last) store_state();
  }

  __device__ void store_state() const {
    fence_async_proxy();
    if (is_elected()) {
#pragma unroll 1
      for (const StateRow& target : stage_.route.targets) {
        if (!target.is_mapped(p_)) continue;
        for_each_panel(p_, target, stage_.route.head,
                       [&](const CUtensorMap& map, Corner at, int i) {
                         store_panel(map, at, panels_.state(i));
                       });
      }
      await_store_sources<0>();
    }
    __syncwarp();
  }

  // The copy engine may still be reading them when this returns.
  __device__ void store_outputs() const {
    if (!writes()) return;
    if (!copies_whole(left_, outputs_.row)) return write_rows(left_.tokens);
    fence_async_proxy();
    if (is_elected()) store_panel(p_.o_map, outputs_, panels_.v());
  }

  // Eight lanes to a row.
  __device__ uint16_t* output_vector(int batch, int token, int head, int column) const {
    return static_cast<uint16_t*>(p_.o.data) + offset_of(p_.o, batch, token, head) + column +
           lane_index() % 8 * 8;
  }

  __device__ void write_rows(int rows) const {
#pragma unroll 2
    for (int row = lane_index() / 8; row < rows; row += 4) {
      store_vector(output_vector(outputs_.batch, outputs_.row + row, outputs_.head, own_column()),
                   load_shared(panels_.v().vector(row, lane_index() % 8)));
    }
    __syncwarp();
  }

  // All four loaders together write zeros to some rows of the outputs.
  __device__ void clear(int batch, int begin, int end, int head, int column) const {
#pragma unroll 1
    for (int token = begin + thread_in_group() / 8; token < end; token += 16) {
      store_vector(output_vector(batch, token, head, column), {});
    }
  }

  __device__ void clear_outside_sequences() const {
    const int begin = bound(p_, 0), end = bound(p_, p_.sequences);
#pragma unroll 1
    for (int slab = blockIdx.x; slab < 2 * p_.heads; slab += gridDim.x) {
      clear(0, 0, begin, slab / 2, slab % 2 * kColumns);
      clear(0, end, p_.tokens, slab / 2, slab % 2 * kColumns);
    }
  }

  const PrefillParams& p_;
  const int warp_;
  Stage& stage_;
  const StagePanels panels_;
  const bool solves_;
  int uses_ = 0, tails_ = 0;
  Chunk left_ = {};      // in the stage
  Corner outputs_ = {};  // of that chunk
};

}  // namespace tilewright::gated_delta_rule::prefill
