// A loader is the warp that owns one stage. It walks the block's units, brings every fourth chunk,
// and writes out what the state left of the one before.
#pragma once

#include "csrc/common/cuda/memory.cuh"
#include "csrc/common/cuda/tma.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/ring.cuh"

namespace tilewright::gated_delta_rule::prefill {

template <class T, bool kOutputs>
class Loader {
  using Work = Unit<kOutputs>;
  static constexpr int kKeyBytes = (kOutputs ? 4 : 2) * kPanelBytes;

 public:
  __device__ Loader(const PrefillParams& p, Stage* stages)
      : p_(p),
        warp_(warp_in_group()),
        stage_(stages[warp_]),
        panels_(warp_),
        solves_(is_solved_here(warp_)) {}

  // Clusters take units in turn, forwards and then backwards, which evens out a list sorted by
  // length.
  __device__ void run() {
    const int units = Work::count(p_), blocks = gridDim.x;
    int chunks_before = 0;
    bool forwards = true;
    for (int first = 0; first < units; first += blocks, forwards = !forwards) {
      const int number = first + (forwards ? blockIdx.x : (blocks - 1 - blockIdx.x) ^ 1);
      if (number >= units) break;
      const Work unit(p_, number);
      if (!unit.exists) continue;
      if (kOutputs && unit.row < 0) clear(unit.batch, unit.begin, unit.end, unit.head, unit.column);
      const int chunks = max(ceil_div(unit.length(), kChunk), 1);
      for (int i = (warp_ - chunks_before) & 3; i < chunks; i += kStages) load(unit, i * kChunk);
      chunks_before += chunks;
    }
    await_stage();
    write_outputs();
    if (lane_index() == 0) stage_.chunk.is_end = true;
    stage_.landed.arrive();
    if (kOutputs && p_.bounds.data && !p_.order.data) clear_outside_sequences();
  }

 private:
  __device__ void load(const Work& unit, int offset) {
    const int tokens = min(unit.length() - offset, kChunk), token = unit.begin + offset;
    const bool leads = lane_index() == 0, is_whole = tokens == kChunk;
    Gates<T> gates[2];
    if (solves_) start_gates(gates, unit, token, tokens);

    await_stage();
    if (is_whole && leads) copy_keys(unit, token, stage_.landed);
    if (!is_whole) load_tail(unit, token, tokens);
    if (solves_) finish_gates(gates, tokens);
    if (leads) describe(unit, offset, tokens);
    stage_.landed.arrive_expecting(is_whole && leads ? kKeyBytes : 0);

    if (is_whole) write_outputs();
    if (leads) {
      const int values = is_whole ? copy_values(unit, token, stage_.ready) : 0;
      stage_.ready.arrive_expecting(
          values + (solves_ ? 0 : kSolutionBytes<kOutputs> + sizeof(StateFactors)));
    }
    outputs_ = output_row(unit.batch, token, unit.head, unit.column);
    output_rows_ = tokens;
    ++uses_;
  }

  __device__ void copy_keys(const Work& unit, int token, Barrier& barrier) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Corner corner = {unit.batch, token, unit.key_head, 64 * half};
      copy_panel(panels_.k(half), p_.k_map, corner, barrier);
      if (kOutputs) copy_panel(panels_.q(half), p_.q_map, corner, barrier);
    }
  }

  // Returns the bytes that are on their way.
  __device__ int copy_values(const Work& unit, int token, Barrier& barrier) const {
    if (!unit.has_values()) return 0;
    copy_panel(panels_.v(), p_.v_map, {unit.batch, token, unit.head, unit.column}, barrier);
    return kPanelBytes;
  }

  // The rows past a short chunk's end belong to another sequence, and may hold anything.
  __device__ void load_tail(const Work& unit, int token, int tokens) {
    write_outputs();
    if (!tokens) return;
    if (lane_index() == 0) {
      copy_keys(unit, token, stage_.tail_landed);
      stage_.tail_landed.arrive_expecting(kKeyBytes + copy_values(unit, token, stage_.tail_landed));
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

  __device__ void describe(const Work& unit, int offset, int tokens) {
    const bool is_last = offset + tokens == unit.length();
    stage_.chunk = {tokens, is_last, unit.has_values(), false};
    if (offset == 0) stage_.route.source = unit.source(p_), stage_.route.identity = unit.identity();
    if (is_last)
      stage_.route.targets[0] = unit.target(p_, 0), stage_.route.targets[1] = unit.target(p_, 1);
  }

  // A lane takes two tokens.
  __device__ void start_gates(Gates<T> (&gates)[2], const Work& unit, int token, int tokens) const {
    if (!tokens) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int own = token + min(2 * lane_index() + i, tokens - 1);
      gates[i] = {p_, offset_of(p_.g, unit.batch, own, unit.head),
                  offset_of(p_.beta, unit.batch, own, unit.head), unit.head};
    }
  }

  // Absent tokens get no decay and a beta of 0, so they change nothing.
  __device__ void finish_gates(const Gates<T> (&gates)[2], int tokens) const {
    // Any lower decay is 0 as well, and would cost the running sum its precision.
    constexpr float kLog2OfE = 1.44269504f, kLowest = -160.0f;
    const int first = 2 * lane_index();
    float decay[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float step = gates[i].log_decay(p_) * kLog2OfE;
      decay[i] = first + i >= tokens ? 0.0f : step < kLowest ? kLowest : step;
      stage_.beta[first + i] = first + i >= tokens ? 0.0f : gates[i].beta(p_);
    }
    float sum = decay[0] + decay[1];
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const float earlier = __shfl_up_sync(kAllLanes, sum, distance);
      if (lane_index() >= distance) sum += earlier;
    }
    stage_.decay[first] = sum - decay[1];
    stage_.decay[first + 1] = sum;
  }

  __device__ void await_stage() {
    if (!uses_) return;
    stage_.ready.wait(uses_ - 1);
    stage_.drained.wait(uses_ - 1);
  }

  __device__ uint16_t* output_row(int batch, int token, int head, int column) const {
    return static_cast<uint16_t*>(p_.o.data) + offset_of(p_.o, batch, token, head) + column;
  }

  // Eight lanes to a row.
  __device__ void write_outputs() const {
    if (!kOutputs) return;
    const int vector = lane_index() % 8, first = lane_index() / 8;
    uint16_t* target = outputs_ + first * p_.o.strides[1] + 8 * vector;
#pragma unroll 1
    for (int row = first; row < output_rows_; row += 16) {
      Packed<8> values[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] = load_shared(panels_.v().vector(row + 4 * i, vector));
#pragma unroll
      for (int i = 0; i < 4; ++i, target += 4 * p_.o.strides[1]) {
        if (row + 4 * i < output_rows_) store_vector(target, values[i]);
      }
    }
    __syncwarp();
  }

  // All four loaders together write zeros to some rows of the outputs.
  __device__ void clear(int batch, int begin, int end, int head, int column) const {
#pragma unroll 1
    for (int token = begin + threadIdx.x % kWarpgroupSize / 8; token < end; token += 16) {
      store_vector(output_row(batch, token, head, column + lane_index() % 8 * 8), {});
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
  uint16_t* outputs_ = nullptr;  // of the chunk in the stage
  int output_rows_ = 0;
};

}  // namespace tilewright::gated_delta_rule::prefill
