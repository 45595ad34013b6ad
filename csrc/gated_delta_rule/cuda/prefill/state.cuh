// The warpgroup that carries the state from chunk to chunk.
//
// It holds 64 columns of S transposed, as an accumulator. Everything is then a product with its
// left operand in registers, and nothing on the path from one state to the next touches shared
// memory:
//
//   R = v^T - (S^T k^T) exp(G)           what the state fails to recall
//   D = R W                              what each token writes
//   o^T = (S^T q^T) exp(G) + D P
//   S^T = exp(G_last) S^T + (D exp(G_last - G)) k
#pragma once

#include "csrc/gated_delta_rule/cuda/prefill/ring.cuh"

namespace tilewright::gated_delta_rule::prefill {

template <class T, bool kOutputs>
class State {
  using Tokens = Accumulator<kChunk>;
  using Fragments = Fragment[kBlocks];

 public:
  __device__ explicit State(Stage* stages) : stages_(stages) {}

  __device__ void run() {
    bool is_first = true;
#pragma unroll 1
    for (uint32_t n = 0;; ++n) {
      Stage& stage = stages_[n % kStages];
      stage.landed.wait(n / kStages);
      const Chunk chunk = stage.chunk;
      if (chunk.is_end) return;
      if (is_first) start(stage.route);
      is_first = chunk.is_last;
      stage.ready.wait(n / kStages);
      if (chunk.tokens) advance(stage, chunk.has_values, n);
      if (!chunk.is_last) {
        release(stage, n);
        continue;
      }
      StateSlab target = stage.route.targets[0];
      const StateSlab second = stage.route.targets[1];
      release(stage, n);
#pragma unroll 1
      for (int i = 0; i < 2; ++i, target = second) write(target);
    }
  }

 private:
  __device__ static void release(Stage& stage, uint32_t n) {
    stage.drained.arrive();
    __syncwarp();
    if (lane_index() == 0) stage.released.arrive_in(n % kCluster);
  }

  __device__ static int own_row() {
    return threadIdx.x % kWarpgroupSize / kWarpSize * 16 + lane_row();
  }

  // Calls `visit` with each of the lane's values and its place in `slab`.
  template <class Element, class Visit>
  __device__ void for_each_value(const StateSlab& slab, Visit visit) {
    Element* place = static_cast<Element*>(slab.data) + own_row() * slab.v_stride +
                     2 * lane_part() * slab.k_stride;
#pragma unroll
    for (auto& quad : state_.quads) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        visit(quad[i], place + i / 2 * 8 * slab.v_stride + i % 2 * slab.k_stride);
      place += 8 * slab.k_stride;
    }
  }

  __device__ void start(const StateRoute& route) {
    const StateSlab source = route.source;
    if (source.data && source.is_fp32) {
      for_each_value<float>(source, [](float& value, float* place) { value = *place; });
    } else if (source.data) {
      for_each_value<bf16>(source, [](float& value, bf16* place) { value = *place; });
    } else {
      const int one =
          kOutputs || route.identity < 0 ? -kDim : route.identity + own_row() - 2 * lane_part();
#pragma unroll
      for (int quad = 0; quad < kDim / 8; ++quad) {
#pragma unroll
        for (int i = 0; i < 4; ++i) state_.quads[quad][i] = 8 * (quad - i / 2) + i % 2 == one;
      }
    }
  }

  __device__ void write(const StateSlab& target) {
    if (target.data && target.is_fp32) {
      for_each_value<float>(target, [](float value, float* place) { *place = value; });
    } else if (target.data) {
      for_each_value<bf16>(target, [](float value, bf16* place) { *place = value; });
    }
  }

  // What a lane names to move 16 tokens of the warp's columns of v or o, transposed.
  __device__ static uint32_t values_of(Panel panel, int block) {
    const int lane = lane_index();
    return panel.vector(16 * block + lane / 16 * 8 + lane % 8, warp_index() % 4 * 2 + lane / 8 % 2);
  }

  template <int kWidth>
  __device__ static Fragment rounded(const Accumulator<kWidth>& sum, int block) {
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      fragment.pairs[i] = pack<T>(sum.pair(block, i)[0], sum.pair(block, i)[1]);
    return fragment;
  }

  __device__ static void scale_columns(Tokens& sum, const PerToken& factors) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const auto columns = factors.of_block(block);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sum.pair(block, i)[0] *= columns.of_pair(i).x;
        sum.pair(block, i)[1] *= columns.of_pair(i).y;
      }
    }
  }

  // Starts sum = S^T rows^T, for the rows of k or q.
  __device__ static void read_with(Tokens& sum, const Fragment (&state)[kDim / 16],
                                   Panel first_half) {
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      wgmma<T>(sum, state[step],
               columns_of(first_half, step % 4).advanced(step / 4 * 2 * kPanelBytes), step > 0);
    }
    commit_products();
  }

  // Starts sum = left * the matrix in `right`, plus sum if `add`.
  template <int kWidth>
  __device__ static void multiply(Accumulator<kWidth>& sum, const Fragments& left, Panel right,
                                  bool add) {
    begin_products();
#pragma unroll
    for (int step = 0; step < kBlocks; ++step)
      wgmma<T>(sum, left[step], rows_of(right, step, 2 * kChunk), add || step > 0);
    commit_products();
  }

  __device__ static void find_residuals(Fragments& residuals, const Tokens& recalled,
                                        const PerToken& key_reads) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const auto factors = key_reads.of_block(block);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 v = unpack<T>(residuals[block].pairs[i]), factor = factors.of_pair(i);
        const float* two = recalled.pair(block, i);
        residuals[block].pairs[i] =
            pack<T>(fmaf(two[0], factor.x, v.x), fmaf(two[1], factor.y, v.y));
      }
    }
  }

  // The state decays only once its rounded copy has been read, or ptxas would wait for every
  // product.
  __device__ void advance(Stage& stage, bool has_values, uint32_t n) {
    constexpr int kOutputProducts = kOutputs ? 1 : 0;
    const StagePanels panels(n % kStages);
    const SolutionPanels solved(n % kCluster);

    Fragment state[kDim / 16];
#pragma unroll
    for (int block = 0; block < kDim / 16; ++block) state[block] = rounded(state_, block);
    Tokens recalled, outputs;
    begin_products();
    read_with(recalled, state, panels.k(0));
    if constexpr (kOutputs) read_with(outputs, state, panels.q(0));

    Fragments residuals = {};
    if (kOutputs || has_values) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block)
        residuals[block] = load_matrices<true>(values_of(panels.v(), block));
    }
    await_products<kOutputProducts>();
    recalled.pin();

    find_residuals(residuals, recalled, stage.factors.key_reads);
    Tokens writes;
    multiply(writes, residuals, solved.w(), false);
    if constexpr (kOutputs) {
      await_products<1>();
      outputs.pin();
      scale_columns(outputs, stage.factors.query_reads);
      outputs.pin();
    }
    const float decay = stage.factors.chunk_decay;
#pragma unroll
    for (auto& quad : state_.quads) {
#pragma unroll
      for (float& value : quad) value *= decay;
    }
    await_products();
    writes.pin();

    Fragments plain, decayed;
    if constexpr (kOutputs) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) plain[block] = rounded(writes, block);
      multiply(outputs, plain, solved.p(), true);
    }
    scale_columns(writes, stage.factors.key_writes);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) decayed[block] = rounded(writes, block);
    multiply(state_, decayed, panels.k(0), true);

    if constexpr (kOutputs) {
      await_products<1>();
      outputs.pin();
#pragma unroll
      for (int block = 0; block < kBlocks; ++block)
        store_matrices<true>(values_of(panels.v(), block), rounded(outputs, block));
    }
    await_products();
    state_.pin();
  }

  Stage* const stages_;
  Accumulator<kDim> state_;
};

}  // namespace tilewright::gated_delta_rule::prefill
