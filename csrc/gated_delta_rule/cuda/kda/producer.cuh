// The warps that move a block's data, so that the others find no address.
#pragma once

#include "csrc/common/cuda/ptx/tma.cuh"
#include "csrc/gated_delta_rule/cuda/kda/gates.cuh"
#include "csrc/gated_delta_rule/cuda/kda/stages.cuh"

namespace tilewright::gated_delta_rule::kda {

// Calls `visit` with the map, the coord and the place in a record of each smem tile of inputs.
template <class Visit>
__device__ __forceinline__ void for_each_input(const KdaParams& p, const Run& rest, Visit visit) {
  const auto at = [&](int tile) { return Coord4{rest.batch, rest.token, rest.head, 64 * tile}; };
  unrolled<2>([&](int half) {
    visit(p.g_map, at(half << p.g.is_wide), kGates + 2 * half);
    if (p.g.is_wide) visit(p.g_map, at(2 * half + 1), kWideGates + 2 * half);
    visit(p.q_map, at(half), kQueries + 2 * half), visit(p.k_map, at(half), kReadKeys + 2 * half);
  });
}

// A warp brings the first chunk of `rest`. It calls `await` before it touches the record's place.
template <class Await>
__device__ __forceinline__ void fetch(const KdaParams& p, const Run& rest, Inputs& inputs,
                                      StagedRecord record, Await await) {
  const bool copies = elect_one();
  if (copies)
    for_each_input(p, rest, [](const CUtensorMap& map, Coord4 at, int) { tma_prefetch(map, at); });
  const int lane = unhoisted(lane_index());
  Scalar<bf16> betas[2], biases[4];
  unrolled<2>([&](int i) {
    const int token = rest.token + min(2 * lane + i, rest.tokens - 1);
    betas[i] = {p.beta, offset_of(p.beta, rest.batch, token, rest.head)};
  });
  const Scalar<bf16> a_log = parameter<bf16>(p.a_log, rest.head);
  unrolled<2>([&](int i) { inputs.betas[2 * lane + i] = beta_from(p, betas[i].value()); });
  if (copies) inputs.tokens = rest.tokens, inputs.rate = __expf(a_log.value()) + 1e-37f;
  unrolled<4>(
      [&](int i) { biases[i] = parameter<bf16>(p.dt_bias, rest.head * kDim + 4 * lane + i); });
  unrolled<4>([&](int i) { inputs.biases[lane][i] = biases[i].value(); });
  await();
  if (copies) {
    for_each_input(p, rest, [&](const CUtensorMap& map, Coord4 at, int tile) {
      tma_load(record.tile(tile), map, at, inputs.loaded);
    });
  }
  inputs.loaded.arrive_and_expect_tx(copies ? (6 + 2 * p.g.is_wide) * kTileBytes : 0);
}

// Asks the L2 for a unit's state, 64 bytes at a time.
__device__ __forceinline__ void prefetch_state(const TensorView<>& view, const Unit& unit) {
  const int64_t across = max(view.strides[2], view.strides[3]),
                along = min(view.strides[2], view.strides[3]);
  int64_t at = offset_of(view, unit.row, unit.run.head, 0) + lane_index() / 8 * across +
               lane_index() % 8 * 16 * along;
#pragma unroll 1
  for (int row = 0; row < kDim; row += 4, at += 4 * across)
    prefetch_line(static_cast<char*>(view.data) + (at << (1 + view.is_wide)));
}

// Waits until the preparer is done with the stage's last `Inputs`.
__device__ __forceinline__ void await_inputs(Chunks at) {
  if (at.phase()) at.stage().full.wait(at.phase() - 1);
}

// A warp brings the chunks of one preparer.
__device__ __forceinline__ void produce(const KdaParams& p, Chunks at) {
  int chunk = at.step;  // its next, in the unit at hand
  for_each_unit(p, [&](const Unit& unit, int) {
    if (chunk == 1 && p.state.data && unit.row >= 0) prefetch_state(p.state, unit);
#pragma unroll 1
    for (; chunk < unit.run.chunks(); chunk += kPreparers, at.advance(kPreparers)) {
      const Run rest = unit.run.from_chunk(chunk);
      const bool is_long = unit.run.tokens > p.long_above, copies = elect_one();
      const StagedRecord record(at.index());
      Inputs& inputs = at.stage().inputs;
      await_inputs(at);
      if (!is_long) {
        fetch(p, rest, inputs, record, [&] { at.producer_acquire(); });
      } else {
        at.producer_acquire();
        if (copies) {
          const int64_t slot = first_slot(p, unit.run) + chunk;
          inputs.tokens = Inputs::kPrepared;
          tma_load_1d(record.address, p.records + slot * p.heads + rest.head, kRecordBytes,
                      inputs.loaded);
        }
        inputs.loaded.arrive_and_expect_tx(copies ? kRecordBytes : 0);
      }
      unrolled<2>([&](int half) {
        if (copies) tma_prefetch(p.v_map, Coord4{rest.batch, rest.token, rest.head, 64 * half});
      });
    }
    chunk -= unit.run.chunks();
  });
  await_inputs(at), at.producer_acquire();
  if (elect_one()) at.stage().inputs.tokens = Inputs::kEnd;
  at.stage().inputs.loaded.arrive();
}

// A warp that owns one tile of v. It writes the outputs that the state left there, and refills it.
class ValueMover {
 public:
  __device__ ValueMover(const KdaParams& p, PipelineStage* tiles, int tile)
      : p_(p), at_(tiles, tile) {}

  __device__ void run() {
    int turn = at_.index();  // its next, in the unit at hand
    for_each_unit(p_, [&](const Unit& unit, int) {
#pragma unroll 1
      for (; turn < unit.turns(); turn += kValueTiles, at_.advance()) {
        store_outputs();
        load_values(unit.rest_at(turn), unit.column_at(turn));
      }
      turn -= unit.turns();
    });
    store_outputs();
  }

 private:
  // Eight lanes share a row.
  __device__ static int row(int i) { return 4 * i + lane_index() / 8; }
  __device__ uint32_t staged(int i) const {
    return values_in(at_.index()).vector(row(i % 2), lane_index() % 8) +
           i / 2 * 8 * SmemTile::kRowBytes;
  }

  // The rows past a sequence's end become zeros.
  __device__ void load_values(const Run& rest, int column) {
    const bf16* place = rest.place_in(p_.v, row(0)) + column + lane_index() % 8 * 8;
    rows_ = rest.tokens - row(0);
    unrolled<kChunk / 4>([&](int i) {
      cp_async(staged(i), place, 4 * i < rows_ ? 16 : 0);
      place += 4 * p_.v.strides[1];
    });
    cp_async_commit();
    outputs_ = rest.place_in(p_.o, row(0)) + column + lane_index() % 8 * 8;
    cp_async_wait<0>();
    at_.stage().full.arrive();
  }

  __device__ void store_outputs() {
    if (!at_.phase()) return;
    at_.producer_acquire();
#pragma unroll 1
    for (int i = 0; i < kChunk / 4; i += 2, outputs_ += 8 * p_.o.strides[1]) {
      const Packed<8> upper = load_shared(staged(0) + 4 * i * SmemTile::kRowBytes),
                      lower = load_shared(staged(1) + 4 * i * SmemTile::kRowBytes);
      store_vector(outputs_, upper, 4 * i < rows_);
      store_vector(outputs_ + 4 * p_.o.strides[1], lower, 4 * i + 4 < rows_);
    }
  }

  const KdaParams& p_;
  Pipeline<OneStageState> at_;
  bf16* outputs_;  // the lane's first vector
  int rows_;       // from there to the sequence's end
};

}  // namespace tilewright::gated_delta_rule::kda
