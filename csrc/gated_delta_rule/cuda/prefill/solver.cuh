// The solver and the scorer are the warpgroups that do all that needs no state, for both blocks of
// a pair.
//
// For tokens j <= i of a chunk, with d = exp(G_i - G_j), and k and q normalised and scaled:
//
//   solver    N[j, i] = -beta_i d (k_j . k_i) for j < i, and W = diag(beta) (I - N)^-1
//   scorer    P[j, i] = d (k_j . q_i)
//
// Each token's write is counted in its own unit, u k of stages.cuh, which scales their rows and
// columns. In fp16, W leaves beta to the state.
//
// Both are upper triangular. Warp w holds rows 16w to 16w + 15. It computes rubbish for the blocks
// left of the diagonal, since a branch would keep the blocks' latencies from overlapping, but moves
// none of it: shared memory's bandwidth is scarce, and the smem tiles have zeros there.
//
// The two run the same instructions wherever they can. An SM's cache holds about 2,000, and the
// loops of all four warpgroups must fit in it together.
#pragma once

#include "csrc/common/cuda/ptx/tma.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/inverse.cuh"

namespace tilewright::gated_delta_rule::prefill {

template <class T, class Blocks, bool kOutputs>
class Solver {
  using Scores = Accumulator<kChunk>;
  using Row = Fragment[kBlocks];

 public:
  __device__ Solver(const PrefillParams& p, Stage* stages, bool scores = false)
      : p_(p), stages_(stages), warp_(warp_in_group()), scores_(kOutputs && scores) {}

  // Takes every second chunk.
  __device__ void run(uint32_t first) {
#pragma unroll 1
    for (Chunks at(stages_, {first});; at.advance(2)) {
      Stage& stage = at.stage();
      at.consumer_wait();
      const Chunk chunk = stage.chunk;
      if (chunk.is_end) return;
      if (chunk.tokens) {
        solve(at);
      } else {
        await_readers(at);
        if (needs_lengths()) await_norms(at);
        stage.ready.arrive();
      }
    }
  }

 private:
  // The columns of the products come from these.
  __device__ SmemTile operand(StageTiles tiles) const { return scores_ ? tiles.q(0) : tiles.k(0); }

  // The scorer needs the keys' norms, so it sees all that the factors need, and the solver never
  // waits for it.
  __device__ bool sends_factors() const { return scores_ || !kOutputs; }

  __device__ bool needs_lengths() const { return kIsScaled<T> || p_.normalises; }

  __device__ PerToken& gains_of(Stage& stage) const {
    return scores_ ? stage.query_gain : stage.key_gain;
  }

  __device__ void solve(Chunks at) const {
    Stage& stage = at.stage();
    const StageTiles tiles(at.index());
    Scores scores;
    warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      const int half = step / 4 * 2 * kTileBytes;
      wgmma<T>(scores, columns_of(tiles.k(0), step % 4).advanced(half),
               columns_of(operand(tiles), step % 4).advanced(half), step > 0);
    }
    warpgroup_commit_batch();
    const float query_length = needs_lengths() && scores_ ? squared_length(tiles.q(0)) : 0.0f;
    warpgroup_wait();
    scores.fence_operand();
    if (needs_lengths()) apply_norms(at, scores_ ? query_length : diagonal(scores));
    Scores weights;
    find_weights(weights, stage);
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i) scores[i] *= weights[i];
    scores.fence_operand();

    Row row;
    if (scores_) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) row[block] = rounded<T>(scores, block);
    } else {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block)
        stmatrix(block_of(Blocks::scratch(at.step), warp_, block), rounded<fp16>(scores, block),
                 block >= warp_);
      const auto beta = [&](int token) { return kIsScaled<T> ? 1.0f : stage.beta[token]; };
      invert<T>(row, Blocks::scratch(at.step), warp_, beta);
    }
    await_readers(at);
    if (sends_factors()) write_factors(at);
    publish(row, at);
  }

  // Those of the last solution in the place that this chunk's will take.
  __device__ void await_readers(Chunks at) const {
    const Chunks last = at.after(-Blocks::kSolutions);
    if (int(last.step) >= 0) last.stage().released.wait(last.phase());
  }

  // The token whose norm this lane finds.
  __device__ int own_token() const { return 16 * warp_ + lane_index() % 16; }

  // Two lanes share a row.
  __device__ float squared_length(SmemTile first_half) const {
    const int row = own_token(), half = lane_index() / 16;
    float even = 0.0f, odd = 0.0f;
#pragma unroll 4
    for (int vector = 0; vector < 8; ++vector)
      add_squares<T>(even, odd,
                     load_shared(first_half.below(half * 2 * kChunk).vector(row, vector)));
    const float sum = even + odd;
    return sum + __shfl_xor_sync(kAllLanes, sum, 16);
  }

  // The product of the lane's token with itself.
  __device__ float diagonal(const Scores& scores) const {
    float halves[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float own = 0.0f;
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const float* pair = scores.pair(block, 3 * half);
        if (block == warp_) own = lane_row() % 2 ? pair[1] : pair[0];
      }
      halves[half] = __shfl_sync(kAllLanes, own, lane_index() % 8 * 4 + lane_index() % 8 / 2);
    }
    return lane_index() % 16 < 8 ? halves[0] : halves[1];
  }

  // The solver takes the keys, and the scorer the queries. Norms go into the gates, so k and q stay
  // as they are.
  __device__ void apply_norms(Chunks at, float squared_length) const {
    Stage& stage = at.stage();
    const int lane = lane_index(threadIdx.x), token = own_token();
    const float norm = rsqrtf(squared_length + kNormEpsilon);
    if (at.step >= kStages) stage.ready.wait(at.phase() - 1);
    if (kIsScaled<T> && lane < 16) {
      apply_unit(stage, token, squared_length, p_.normalises ? norm : 1.0f);
    } else if (lane < 16) {
      gains_of(stage)[token] *= norm;
      if (!scores_) stage.key_decay[token] -= __log2f(norm), stage.key_norm[token] = norm;
    }
    await_norms(at);
  }

  __device__ void await_norms(Chunks at) const {
    Stage& stage = at.stage();
    stage.normed.arrive();
    if (sends_factors()) {
      stage.normed.wait(at.phase());
    } else {
      warpgroup_sync();
    }
  }

  // The unit takes a row to a length in [1/2, 1). A row of zeros gets a norm of 0 instead, so that
  // its token writes nothing, whatever its value.
  __device__ void apply_unit(Stage& stage, int token, float squared_length, float norm) const {
    int unit = -((exponent_of(squared_length) + 2) >> 1);
    if (squared_length == 0) unit = 0, norm = 0;
    const float length = norm * power_of_two(-unit);
    if (scores_) {
      stage.output_gain[token] = stage.query_gain[token] * length;
      stage.query_gain[token] = power_of_two(unit);
    } else {
      stage.beta[token] *= length;
      stage.key_gain[token] *= length * norm;
      stage.key_decay[token] -= unit;
      stage.key_norm[token] = norm;
      stage.key_unit[token] = power_of_two(unit);
    }
  }

  // What multiplies each of the lane's products. The inverse ignores what is below the diagonal.
  __device__ void find_weights(Scores& weights, Stage& stage) const {
    const int row = 16 * warp_ + lane_row();
    const float row_decays[2] = {stage.key_decay[row], stage.key_decay[row + 8]};
    PerToken::Columns decays[kBlocks] = {}, gains[kBlocks] = {};
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (block < warp_) continue;
      decays[block] = stage.decay.of_block(block);
      gains[block] = gains_of(stage).of_block(block);
    }
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int past_diagonal = i == 2 ? 0 : 8 * (i / 2 - i % 2) + 2 * lane_part() - lane_row();
        const bool crossed = kOutputs && block == warp_;
        const float2 decay = decays[block].of_pair(i), gain = gains[block].of_pair(i);
        const float low = crossed && past_diagonal < 0 ? -INFINITY : decay.x;
        const float high = crossed && past_diagonal < -1 ? -INFINITY : decay.y;
        weights.pair(block, i)[0] = exp2_fast(low - row_decays[i % 2]) * gain.x;
        weights.pair(block, i)[1] = exp2_fast(high - row_decays[i % 2]) * gain.y;
      }
    }
  }

  // The last warps have the least to publish.
  __device__ void write_factors(Chunks at) const {
    Stage& stage = at.stage();
    if (warp_ < 2) return;
    const int token = thread_in_group() - kChunk;
    const float decay = stage.decay[token], total = stage.decay[kChunk - 1];
    const float so_far = exp2_fast(decay), norm = stage.key_norm[token];
    const float query_gain = stage.query_gain[token], unit = stage.key_unit[token];
    if (at.step >= kStages && !Blocks::is_helper()) stage.empty.wait(at.phase() - 1);
    stage.factors.key_reads[token] = -so_far * norm;
    stage.factors.query_reads[token] = so_far * query_gain;
    if (token == kChunk - 1) stage.factors.chunk_decay = so_far;
    const float to_end = exp2_fast(total - decay);
    if constexpr (kIsScaled<T>) {
      const bool fits =
          unit >= power_of_two(kSmallestKeyUnit) && unit <= power_of_two(kLargestKeyUnit);
      const float beta = stage.beta[token];
      stage.factors.key_writes[token] = fits ? to_end * unit : to_end;
      stage.range.key_scales[token] = fits ? 1.0f : unit;
      stage.range.write_gains[token] = beta;
      stage.range.lasting_gains[token] = beta * to_end;
      if (kOutputs) stage.range.output_gains[token] = stage.output_gain[token];
    } else {
      stage.factors.key_writes[token] = to_end * norm * unit;
    }
  }

  __device__ void publish(const Row& row, Chunks at) const {
    Stage& stage = at.stage();
    const SolutionTiles solution = Blocks::solution(at.step);
    const SmemTile result = scores_ ? solution.p() : solution.w();
    stmatrix(block_of(result, warp_, scores_ ? 0 : warp_), row[0], !scores_ || warp_ == 0);
#pragma unroll
    for (int block = 1; block < kBlocks; ++block)
      stmatrix(block_of(result, warp_, block), row[block], block >= warp_ + !scores_);
    fence_async_proxy();
    stage.ready.arrive();
    warpgroup_sync();
    if (warp_ != (scores_ ? 2 : 3) || !elect_one()) return;
#pragma unroll
    for (int other = 0; other < kPair; ++other) {
      if (other == own_block()) continue;
      tma_copy_to_peer(other, result.address, kTileBytes, stage.ready);
      if (sends_factors())
        tma_copy_to_peer(other, shared_address(&stage.factors), kFactorBytes<T>, stage.ready);
    }
  }

  const PrefillParams& p_;
  Stage* const stages_;
  const int warp_;
  const bool scores_;
};

}  // namespace tilewright::gated_delta_rule::prefill
