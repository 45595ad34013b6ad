// The solver is a warpgroup that does all that needs no state, for every second chunk and for both
// blocks of the cluster.
//
// For tokens j <= i of a chunk, with d = exp(G_i - G_j), and k and q normalised and scaled:
//
//   N[j, i] = -beta_i d (k_j . k_i)      W = diag(beta) (I - N)^-1, where N's diagonal counts as 0
//   P[j, i] = d (k_j . q_i)
//
// Both are upper triangular. Warp w holds rows 16w to 16w + 15. It computes rubbish for the blocks
// left of the diagonal, since a branch would keep the blocks' latencies from overlapping, and
// leaves the zeros that are there in the panels.
#pragma once

#include "csrc/common/cuda/tma.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/inverse.cuh"

namespace tilewright::gated_delta_rule::prefill {

template <class T, bool kOutputs>
class Solver {
  using Products = Accumulator<kOutputs ? 2 * kChunk : kChunk>;  // k k^T, and k q^T to its right

 public:
  __device__ Solver(const PrefillParams& p, Stage* stages)
      : p_(p), stages_(stages), warp_(warp_in_group()), own_(own_block()) {}

  __device__ void run() {
    for (int block = 0; block < warp_; ++block) {
      store_matrices(block_of(own_.w(), warp_, block), {});
      store_matrices(block_of(own_.p(), warp_, block), {});
    }
#pragma unroll 1
    for (uint32_t n = own_block();; n += kCluster) {
      Stage& stage = stages_[n % kStages];
      stage.landed.wait(n / kStages);
      if (stage.chunk.is_end) return;
      if (n >= kStages) stage.drained.wait(n / kStages - 1);
      solve(stage, n);
    }
  }

 private:
  __device__ void solve(Stage& stage, uint32_t n) const {
    const StagePanels panels(n % kStages);
    Products products;
    begin_products();
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      const auto keys = columns_of(panels.k(0), step % 4).advanced(step / 4 * 2 * kPanelBytes);
      wgmma<T>(products, keys, keys, step > 0);
    }
    commit_products();
    write_factors(stage, panels);
    warpgroup_sync();
    await_products();
    products.pin();

    Fragment p[kBlocks], w[kBlocks];
    apply_decay(p, stage, products);
    invert(w, scratch_panel(), warp_);

    if (n >= kCluster) stages_[(n - kCluster) % kStages].released.wait((n - kCluster) / kStages);
    publish(w, p, stage);
    fence_async_proxy();
    stage.ready.arrive();
    warpgroup_sync();
    if (threadIdx.x % kWarpgroupSize == 0) {
      mirror(own_block() ^ 1, shared_address(&stage.factors), sizeof(StateFactors), stage.ready);
      mirror(own_block() ^ 1, own_.first.address, kSolutionBytes<kOutputs>, stage.ready);
    }
  }

  __device__ static float inverse_norm(Panel first_half, int row) {
    float even = 0.0f, odd = 0.0f;
#pragma unroll 4
    for (int vector = 0; vector < kDim / 8; ++vector) {
      const Packed<8> values =
          load_shared(first_half.below(vector / 8 * 2 * kChunk).vector(row, vector % 8));
#pragma unroll
      for (const uint32_t pair : values.pairs) {
        const float2 x = unpack<T>(pair);
        even = fmaf(x.x, x.x, even), odd = fmaf(x.y, x.y, odd);
      }
    }
    return rsqrtf(even + odd + kNormEpsilon);
  }

  // Two warps take the keys, and two the queries. Norms become factors, so k and q stay as they
  // are.
  __device__ void write_factors(Stage& stage, StagePanels panels) const {
    const bool takes_key = warp_ >= 2;
    if (!takes_key && !kOutputs) return;
    const int token = threadIdx.x % kChunk;
    const float norm =
        p_.normalises ? inverse_norm(takes_key ? panels.k(0) : panels.q(0), token) : 1.0f;
    const float decay = stage.decay[token], so_far = exp2_fast(decay);
    if (takes_key) {
      stage.key_decay[token] = p_.normalises ? decay - __log2f(norm) : decay;
      stage.key_gain[token] = -stage.beta[token] * norm;
      stage.factors.key_reads[token] = -so_far * norm;
      stage.factors.key_writes[token] = exp2_fast(stage.decay[kChunk - 1] - decay) * norm;
      if (token == kChunk - 1) stage.factors.chunk_decay = so_far;
    } else {
      stage.query_gain[token] = p_.scale * norm;
      stage.factors.query_reads[token] = so_far * p_.scale * norm;
    }
  }

  // Stores N in the scratch panel, and returns P.
  __device__ void apply_decay(Fragment (&p)[kBlocks], Stage& stage,
                              const Products& products) const {
    const int row = 16 * warp_ + lane_row();
    const float row_decays[2] = {stage.key_decay[row], stage.key_decay[row + 8]};
    Fragment n[kBlocks];
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const auto decays = stage.decay.of_block(block), key_gains = stage.key_gain.of_block(block);
      const auto query_gains = stage.query_gain.of_block(block);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int past_diagonal = i == 2 ? 0 : 8 * (i / 2 - i % 2) + 2 * lane_part() - lane_row();
        const bool crossed = block == warp_;
        const float low = exp2_fast(
            crossed && past_diagonal < 0 ? -INFINITY : decays.of_pair(i).x - row_decays[i % 2]);
        const float high = exp2_fast(
            crossed && past_diagonal < -1 ? -INFINITY : decays.of_pair(i).y - row_decays[i % 2]);
        const float* kk = products.pair(block, i);
        n[block].pairs[i] =
            pack<fp16>(low * key_gains.of_pair(i).x * kk[0], high * key_gains.of_pair(i).y * kk[1]);
        if constexpr (kOutputs) {
          const float* kq = products.pair(kBlocks + block, i);
          p[block].pairs[i] = pack<T>(low * query_gains.of_pair(i).x * kq[0],
                                      high * query_gains.of_pair(i).y * kq[1]);
        }
      }
    }
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      store_matrices(block_of(scratch_panel(), warp_, block), n[block]);
  }

  __device__ void publish(const Fragment (&w)[kBlocks], const Fragment (&p)[kBlocks],
                          Stage& stage) const {
    const int row = 16 * warp_ + lane_row();
    const float betas[2] = {stage.beta[row], stage.beta[row + 8]};
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      Fragment scaled;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 two = unpack<fp16>(w[block].pairs[i]);
        scaled.pairs[i] = pack<T>(two.x * betas[i % 2], two.y * betas[i % 2]);
      }
      store_matrices(block_of(own_.w(), warp_, block), scaled, block >= warp_);
      if constexpr (kOutputs)
        store_matrices(block_of(own_.p(), warp_, block), p[block], block >= warp_);
    }
  }

  const PrefillParams& p_;
  Stage* const stages_;
  const int warp_;
  const SolutionPanels own_;
};

}  // namespace tilewright::gated_delta_rule::prefill
