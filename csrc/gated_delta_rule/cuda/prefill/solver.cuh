// The solver and the scorer are the warpgroups that do all that needs no state, for both blocks of
// a pair.
//
// For tokens j <= i of a chunk, with d = exp(G_i - G_j), and k and q normalised and scaled:
//
//   solver    N[j, i] = -beta_i d (k_j . k_i) for j < i, and W = diag(beta) (I - N)^-1
//   scorer    P[j, i] = d (k_j . q_i)
//
// Both are upper triangular. Warp w holds rows 16w to 16w + 15. It computes rubbish for the blocks
// left of the diagonal, since a branch would keep the blocks' latencies from overlapping, but moves
// none of it: shared memory's bandwidth is scarce, and the panels have zeros there.
#pragma once

#include "csrc/common/cuda/tma.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/inverse.cuh"

namespace tilewright::gated_delta_rule::prefill {

enum class Finds { kInverse, kScores };

template <class T, class Blocks, bool kOutputs, Finds kFinds>
class Solver {
  static constexpr bool kInverts = kFinds == Finds::kInverse;
  // The scorer needs the keys' norms, so it sees all the factors, and the solver never waits for
  // it.
  static constexpr bool kSendsFactors = !kInverts || !kOutputs;
  using Products = Accumulator<kChunk>;
  using Row = Fragment[kBlocks];

 public:
  __device__ Solver(const PrefillParams& p, Stage* stages)
      : p_(p), stages_(stages), warp_(warp_in_group()) {}

  __device__ void run(uint32_t first, uint32_t step) {
#pragma unroll 1
    for (uint32_t n = first;; n += step) {
      Stage& stage = stages_[n % kStages];
      stage.landed.wait(n / kStages);
      const Chunk chunk = stage.chunk;
      if (chunk.is_end) return;
      if (chunk.tokens) {
        solve(stage, n);
      } else {
        await_readers(n);
        stage.normed.arrive();
        stage.ready.arrive();
      }
    }
  }

 private:
  // The columns of the products come from these.
  __device__ static Panel operand(StagePanels panels) {
    return kInverts ? panels.k(0) : panels.q(0);
  }

  __device__ void solve(Stage& stage, uint32_t n) const {
    const StagePanels panels(n % kStages);
    Products products;
    begin_products();
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      const int half = step / 4 * 2 * kPanelBytes;
      wgmma<T>(products, columns_of(panels.k(0), step % 4).advanced(half),
               columns_of(operand(panels), step % 4).advanced(half), step > 0);
    }
    commit_products();
    if (p_.normalises) apply_norms(stage, n);
    Products weights;
    find_weights(weights, stage);
    weights.pin();
    await_products();
    products.pin();

    Row row;
    weigh(row, products, weights);
    if constexpr (kInverts) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block)
        store_matrices(block_of(Blocks::scratch(n), warp_, block), row[block], block >= warp_);
      const int token = 16 * warp_ + lane_row();
      invert<T>(row, Blocks::scratch(n), warp_, {stage.beta[token], stage.beta[token + 8]});
    }
    await_readers(n);
    publish(row, stage, n);
  }

  // Those of the last solution in the place that this chunk's will take.
  __device__ void await_readers(uint32_t n) const {
    const int last = n - Blocks::kSolutions;
    if (last >= 0) stages_[uint32_t(last) % kStages].released.wait(uint32_t(last) / kStages);
  }

  // Two lanes share a row.
  __device__ static float inverse_norm(Panel first_half, int row) {
    const int half = lane_index() / 16;
    float even = 0.0f, odd = 0.0f;
#pragma unroll 4
    for (int vector = 0; vector < 8; ++vector) {
      const Packed<8> values = load_shared(first_half.below(half * 2 * kChunk).vector(row, vector));
#pragma unroll
      for (const uint32_t pair : values.pairs) {
        const float2 x = unpack<T>(pair);
        even = fmaf(x.x, x.x, even), odd = fmaf(x.y, x.y, odd);
      }
    }
    const float sum = even + odd;
    return rsqrtf(sum + __shfl_xor_sync(kAllLanes, sum, 16) + kNormEpsilon);
  }

  // The solver takes the keys. The scorer takes the queries, but not a helper's, which has every
  // chunk to score. Norms go into the factors, so k and q stay as they are.
  __device__ void apply_norms(Stage& stage, uint32_t n) const {
    constexpr bool kTakesQueries = kOutputs && kInverts == Blocks::kIsHelped;
    const StagePanels panels(n % kStages);
    const int token = 16 * warp_ + lane_index() % 16;
    const float key_norm = kInverts ? inverse_norm(panels.k(0), token) : 1.0f;
    const float query_norm = kTakesQueries ? inverse_norm(panels.q(0), token) : 1.0f;
    if (n >= kStages) stage.ready.wait(n / kStages - 1);
    if (n >= kStages && !Blocks::is_helper()) stage.drained.wait(n / kStages - 1);
    if (kInverts && lane_index() < 16) {
      stage.key_decay[token] -= __log2f(key_norm);
      stage.key_gain[token] *= key_norm;
      stage.factors.key_reads[token] *= key_norm;
      stage.factors.key_writes[token] *= key_norm;
    }
    if (kTakesQueries && lane_index() < 16) {
      stage.query_gain[token] *= query_norm;
      stage.factors.query_reads[token] *= query_norm;
    }
    stage.normed.arrive();
    if constexpr (kSendsFactors) {
      stage.normed.wait(n / kStages);
    } else {
      warpgroup_sync();
    }
  }

  // What multiplies each of the lane's products. The inverse ignores what is below the diagonal.
  __device__ void find_weights(Products& weights, Stage& stage) const {
    const int row = 16 * warp_ + lane_row();
    const float row_decays[2] = {stage.key_decay[row], stage.key_decay[row + 8]};
    PerToken::Columns decays[kBlocks] = {}, gains[kBlocks] = {};
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (block < warp_) continue;
      decays[block] = stage.decay.of_block(block);
      gains[block] = (kInverts ? stage.key_gain : stage.query_gain).of_block(block);
    }
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int past_diagonal = i == 2 ? 0 : 8 * (i / 2 - i % 2) + 2 * lane_part() - lane_row();
        const bool crossed = !kInverts && block == warp_;
        const float2 decay = decays[block].of_pair(i), gain = gains[block].of_pair(i);
        const float low = crossed && past_diagonal < 0 ? -INFINITY : decay.x;
        const float high = crossed && past_diagonal < -1 ? -INFINITY : decay.y;
        weights.pair(block, i)[0] = exp2_fast(low - row_decays[i % 2]) * gain.x;
        weights.pair(block, i)[1] = exp2_fast(high - row_decays[i % 2]) * gain.y;
      }
    }
  }

  __device__ static void weigh(Row& row, const Products& products, const Products& weights) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float *x = products.pair(block, i), *weight = weights.pair(block, i);
        row[block].pairs[i] =
            pack<std::conditional_t<kInverts, fp16, T>>(weight[0] * x[0], weight[1] * x[1]);
      }
    }
  }

  __device__ void publish(const Row& row, Stage& stage, uint32_t n) const {
    const SolutionPanels solution = Blocks::solution(n);
    const Panel result = kInverts ? solution.w() : solution.p();
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (kInverts && block == 0) {
        store_matrices(block_of(result, warp_, warp_), row[0]);
      } else {
        store_matrices(block_of(result, warp_, block), row[block], block >= warp_ + kInverts);
      }
    }
    fence_async_proxy();
    stage.ready.arrive();
    warpgroup_sync();
    if (warp_ != (kInverts ? 3 : 2) || !is_elected()) return;
#pragma unroll
    for (int other = 0; other < kPair; ++other) {
      if (other == own_block()) continue;
      mirror(other, result.address, kPanelBytes, stage.ready);
      if (kSendsFactors)
        mirror(other, shared_address(&stage.factors), sizeof(StateFactors), stage.ready);
    }
  }

  const PrefillParams& p_;
  Stage* const stages_;
  const int warp_;
};

}  // namespace tilewright::gated_delta_rule::prefill
