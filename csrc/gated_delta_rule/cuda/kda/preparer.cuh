// A warpgroup that makes a chunk's record, which is all the work that needs no state.
//
// The inputs change in place: k becomes the read keys, q the queries, and g the written keys.
// Each warp has a block of 16 tokens (scores.cuh). It takes 32 channels a step, in three phases:
//
//   within    the scores inside its block, and its rows decayed to the block's edges
//   across    the scores of its keys with the later blocks
//   extend    its rows decayed to the chunk's edges
#pragma once

#include "csrc/gated_delta_rule/cuda/kda/gates.cuh"
#include "csrc/gated_delta_rule/cuda/kda/record.cuh"
#include "csrc/gated_delta_rule/cuda/kda/scores.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/inverse.cuh"

namespace tilewright::gated_delta_rule::kda {

// For a lane's eight channels.
union alignas(16) PerChannel {
  float values[2][4];
  float2 pairs[4];
  Span spans[4];
};

struct Workspace {
  alignas(16) float column_gains[kChunk];  // of N
  float row_gains[kChunk];                 // of W

  // The decays of the blocks from `first` up to `end`. Those of one block come as floats, and then
  // all become spans.
  __device__ PerChannel* decays(int first, int end) {
    const int more = end - first - 1;
    return runs[more < 0 ? kRuns : more * (2 * kBlocks + 1 - more) / 2 + first];
  }
  static constexpr int kRuns = kBlocks * (kBlocks + 1) / 2;
  PerChannel runs[kRuns + 1][kDim / 8];
};

template <bool kIsWide>  // whether g is fp32
class Preparer {
 public:
  __device__ Preparer(const KdaParams& p, const Inputs& inputs, Workspace& workspace,
                      StagedRecord record)
      : p_(p), inputs_(inputs), workspace_(workspace), record_(record) {}

  // After a barrier, TMA and the tensor cores see the record.
  __device__ void run() {
    begin_phase();
    if (inputs_.tokens < kChunk) pad();
    DiagonalScores diagonal;
    const float rate = inputs_.rate;
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) within(step, rate, diagonal);

    begin_phase();
    warp_ = uniform(thread_ / kWarpSize);
    Scores own_block = diagonal.finish(lane());
    unrolled<2>([&](int i) { find_gains(i, diagonal.key_lengths[i], diagonal.query_lengths[i]); });
    warpgroup_sync();
    if (warp_ >= 2) find_spans();
    stage(own_block, warp_);
    warpgroup_sync();

#pragma unroll 1
    for (int block = warp_ + 1; block < kBlocks; ++block) across(block);
#pragma unroll 1
    for (int block = 0; block < warp_; ++block)
      unrolled<2>([&](int i) { store_shared(scores_at(kP, block, i), 0, 0); });

    // It has a barrier, so no warp is still in `across` after it.
    Fragment w[kBlocks];
    prefill::invert<bf16>(
        w, record_.tile(kW), warp_, [&](int row) { return workspace_.row_gains[row]; }, lane());
    begin_phase();
    extend(kWrittenKeys, warp_ + 1, kBlocks);
    if (warp_ > 0) extend(kReadKeys, 0, warp_), extend(kQueries, 0, warp_);
    warpgroup_sync();
    unrolled<kBlocks>([&](int block) {
      const Fragment beside = block ? w[block] : Fragment{};
      stmatrix(prefill::block_of(record_.tile(kW), warp_, block, lane()), beside, block != warp_);
    });
    stmatrix(prefill::block_of(record_.tile(kW), warp_, warp_, lane()), w[0]);
    fence_async_proxy();
  }

 private:
  static constexpr int kSteps = kDim / 32;

  __device__ int own(int token) const { return thread_ / 4 * 2 + token; }
  __device__ uint32_t lane() const { return thread_ % kWarpSize; }
  __device__ int part() const { return thread_ % 4; }

  // Whatever follows from the index would otherwise be held through the phases before, and spill.
  __device__ void begin_phase() { thread_ = uint32_t(unhoisted(threadIdx.x)) % kWarpgroupSize; }

  // Which eight channels a lane has in a step. The second order has no bank conflicts, but it would
  // overwrite fp32 gates before they are read.
  __device__ int channels(int step) const {
    if (kIsWide) return 4 * step + part();
    return step / 2 * 8 + step % 2 * 2 + part() / 2 * 4 + part() % 2;
  }
  __device__ uint32_t place(Tile tile, int step, int token) const {
    return record_.tile(tile + step / 2 * 2).vector(own(token), channels(step));
  }
  __device__ void load(Vectors& rows, Tile tile, int step, int blocks_on = 0) const {
    unrolled<2>([&](int i) {
      rows[i] = load_shared(place(tile, step, i) + blocks_on * 16 * SmemTile::kRowBytes);
    });
  }
  __device__ void store(const Vectors& rows, Tile tile, int step) const {
    unrolled<2>([&](int i) { store_shared(place(tile, step, i), rows[i]); });
  }

  // Rows past the sequence's end may hold anything. They get no key, no query and no decay.
  __device__ void pad() const {
    const uint32_t none = !p_.a_log.data ? 0
                          : kIsWide      ? __float_as_uint(-INFINITY)
                                         : pack<bf16>(-INFINITY, -INFINITY);
#pragma unroll 1
    for (int i = 0; i < 2 * kSteps; ++i) {
      const int step = i / 2, token = i % 2;
      if (own(token) < inputs_.tokens) continue;
      store_shared(place(kQueries, step, token), {});
      store_shared(place(kReadKeys, step, token), {});
      store_shared(place(kGates, step, token), {none, none, none, none});
      if (kIsWide) store_shared(place(kWideGates, step, token), {none, none, none, none});
    }
    __syncwarp();
  }

  __device__ void within(int step, float rate, DiagonalScores& diagonal) const {
    Decayed rows;
    if (!kIsWide) load(rows.earlier_keys, kGates, step);
    load(rows.queries, kQueries, step), load(rows.later_keys, kReadKeys, step);
    PerChannel& own_decays = workspace_.runs[thread_ / kWarpSize][channels(step)];
    unrolled<2>([&](int half) {
      Rows gates = gates_of(rows.earlier_keys, step, half);
      float biases[4];
      unrolled<4>([&](int c) { biases[c] = inputs_.biases[2 * channels(step) + half][c]; });
      with_gate(p_, rate, [&](auto gate) {
        unrolled<8>([&](int i) {
          gates.values[i / 4][i % 4] = gate(gates.values[i / 4][i % 4], biases[i % 4]);
        });
      });
      float totals[4];
      diagonal.add(rows, half, gates.values, totals, lane());
      if (lane() < 4) unrolled<4>([&](int c) { own_decays.values[half][c] = totals[c]; });
    });
    if (kIsWide) __syncwarp();
    store(rows.earlier_keys, kWrittenKeys, step);
    store(rows.queries, kQueries, step), store(rows.later_keys, kReadKeys, step);
  }

  __device__ Rows gates_of(const Vectors& narrow, int step, int half) const {
    if (!kIsWide) return {narrow, half};
    const SmemTile tile = record_.tile((step % 2 ? kWideGates : kGates) + step / 2 * 2);
    Rows gates;
    unrolled<2>([&](int i) {
      const Packed<8> bits = load_shared(tile.vector(own(i), 2 * part() + half));
      unrolled<4>([&](int c) { gates.values[i][c] = __uint_as_float(bits.pairs[c]); });
    });
    return gates;
  }

  // Of one of the lane's tokens. One that is absent has no key, so it writes nothing.
  __device__ void find_gains(int i, float key_length, float query_length) {
    const auto norm = [&](float length) {
      return p_.normalises ? rsqrtf(length + kNormEpsilon) : 1.0f;
    };
    const float key_norm = norm(key_length);
    const int exponent = prefill::exponent_of(key_length + 1e-30f) >> 1;
    units_[i] = prefill::power_of_two(-exponent);
    if (part() != 0) return;
    const float gain = inputs_.betas[own(i)] * key_norm * prefill::power_of_two(exponent);
    workspace_.row_gains[own(i)] = gain;
    workspace_.column_gains[own(i)] = -gain * key_norm;
    record_.factors().key_reads[own(i)] = -key_norm;
    record_.factors().query_reads[own(i)] = p_.scale * norm(query_length);
  }

  // A thread takes two channels.
  __device__ void find_spans() const {
    const int channel = 2 * thread_ % kDim, group = channel / 8, pair = channel / 2 % 4;
    workspace_.decays(0, 0)[group].spans[pair] = Span::of({1.0f, 1.0f});
    float2 runs[kBlocks];  // from each block up to `end`
#pragma unroll
    for (int end = 1; end <= kBlocks; ++end) {
      const float2 last = runs[end - 1] = workspace_.decays(end - 1, end)[group].pairs[pair];
#pragma unroll
      for (int first = 0; first < end; ++first) {
        if (first < end - 1) runs[first].x *= last.x, runs[first].y *= last.y;
        workspace_.decays(first, end)[group].spans[pair] = Span::of(runs[first]);
      }
    }
    PerToken& decays = record_.factors().decays[channel / kChunk];
    decays[channel % kChunk] = runs[0].x, decays[channel % kChunk + 1] = runs[0].y;
  }

  __device__ void across(int block) const {
    Scores scores;
    unrolled<kSteps>([&](int step) {
      Vectors earlier, keys, queries;
      load(earlier, kWrittenKeys, step);
      load(keys, kReadKeys, step, block - warp_), load(queries, kQueries, step, block - warp_);
      decay(earlier, warp_ + 1, block, step);
      unrolled<2>([&](int half) {
        scores.keys.add(earlier, keys, half), scores.queries.add(earlier, queries, half);
      });
    });
    stage(scores, block);
  }

  __device__ void extend(Tile tile, int first, int end) const {
    Vectors rows[kSteps];
    unrolled<kSteps>([&](int step) { load(rows[step], tile, step); });
    unrolled<kSteps>([&](int step) { decay(rows[step], first, end, step); });
    if (tile == kWrittenKeys) {
      unrolled<8 * kSteps>([&](int i) {
        const int token = i / 4 % 2;
        uint32_t& pair = rows[i / 8][token].pairs[i % 4];
        pair = multiply_add(pair, pack<bf16>(units_[token], units_[token]), 0);
      });
    }
    unrolled<kSteps>([&](int step) { store(rows[step], tile, step); });
  }

  // By the blocks from `first` up to `end`.
  __device__ void decay(Vectors& rows, int first, int end, int step) const {
    const PerChannel decays = workspace_.decays(first, end)[channels(step)];
    unrolled<8>([&](int i) {
      rows[i / 4].pairs[i % 4] = decays.spans[i % 4].times(rows[i / 4].pairs[i % 4]);
    });
  }

  // Where the lane's four columns of a block lie, in the row of one of its tokens.
  __device__ uint32_t scores_at(Tile tile, int block, int token) const {
    return record_.tile(tile).vector(own(token), 2 * block + part() / 2) + part() % 2 * 8;
  }

  // One block of the warp's rows of P, and of N, which is inverted where W will be.
  __device__ void stage(Scores& scores, int block) const {
    float gains[4];
    unrolled<4>([&](int c) { gains[c] = workspace_.column_gains[16 * block + 4 * part() + c]; });
    unrolled<2>([&](int i) {
      const auto n = [&](int c) { return scores.keys.at(i, c) * units_[i] * gains[c]; };
      const auto p = [&](int c) { return scores.queries.at(i, c) * units_[i]; };
      store_shared(scores_at(kW, block, i), pack<fp16>(n(0), n(1)), pack<fp16>(n(2), n(3)));
      store_shared(scores_at(kP, block, i), pack<bf16>(p(0), p(1)), pack<bf16>(p(2), p(3)));
    });
  }

  const KdaParams& p_;
  const Inputs& inputs_;
  Workspace& workspace_;
  const StagedRecord record_;
  uint32_t thread_;
  int warp_;
  float units_[2];  // u of record.cuh
};

}  // namespace tilewright::gated_delta_rule::kda
