// The first kernel for a few tokens, whose time goes into reading the weights. So each block takes
// a piece that it can ask for at once: 64 columns of `w_qb`, or of `wk` and `w_proj`, over one part
// of K. The columns are its MMAs' rows. finish_few.cu adds the parts.
//
// `encode` adds the scaled steps of e4m3 one by one, to one total. For its bits, the parts of some
// columns form a chain: a cluster whose blocks multiply at once, and then hand that total on.
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/indexer/cuda/prolog/quantiser.cuh"
#include "csrc/indexer/cuda/prolog/roles.cuh"

namespace tilewright::indexer {
namespace {

constexpr int count_pieces(const FewProduct& product) {
  return product.parts * product.columns / kMTileRows;
}

// In a chain, those of `q_norm` start on a whole cluster.
template <bool kChains>
constexpr int first_query_piece(const FewParams& p) {
  return kChains ? round_up(count_pieces(p.of_x), p.of_q_norm.parts) : count_pieces(p.of_x);
}

template <class T, int kTokens, bool kChains = false>
class Piece {
 public:
  __device__ Piece(const FewParams& p, const FewProduct& product, Mbarrier (&full)[kPartSteps],
                   unsigned index)
      : p_(p),
        product_(product),
        full_(full),
        part_(index % product.parts),
        first_column_(index / product.parts * kMTileRows) {}

  // The second kernel reads the call's inputs without waiting, so it may only start after the wait.
  __device__ void run() const {
    if (uniform(warp_index()) == 0 && elect_one()) load();
    __syncwarp();
    pdl_wait();
    pdl_launch_dependents();
    if constexpr (kChains) {
      chain();
    } else if constexpr (kIsFp8<T>) {
      store(multiply_blocks([](Sums&) {}));
    } else {
      Sums total[1] = {};
      multiply(total);
      store(total[0]);
    }
  }

 private:
  static constexpr int kStepRows = kMTileRows + kTokens;

  using Sums = Accumulator<kTokens, Sum<T>>;

  __device__ static SmemTile weights(int step) { return smem_base().below(step * kStepRows); }
  __device__ static SmemTile tokens(int step) { return weights(step).below(kMTileRows); }

  // That of value `i` of the `Sums`.
  __device__ static int token_of(int i) { return i / 4 * 8 + 2 * lane_part() + i % 2; }

  __device__ void load() const {
    const auto at = [&](int row, int step) {
      return Coord3{0, row, (part_ * kPartSteps + step) * int(kStageBytes / sizeof(T))};
    };
    const auto load_weights = [&](int step) {
      tma_load(weights(step), product_.weights, at(first_column_, step), full_[step]);
    };
    prefetch_tensor_maps(product_.tokens);
    unrolled<kPartSteps>([&](int step) {
      full_[step].arrive_and_expect_tx((kMTileRows + p_.tokens) * kStageBytes);
      if (p_.weights_are_final) {
        load_weights(step);
      } else {
        tma_prefetch(product_.weights, at(first_column_, step));
      }
    });
    pdl_wait();
    unrolled<kPartSteps>([&](int step) {
      if (!p_.weights_are_final) load_weights(step);
      tma_load(tokens(step), product_.tokens, at(0, step), full_[step]);
    });
  }

  // Into one total, or into one for each step.
  template <int kCount>
  __device__ void multiply(Sums (&sums)[kCount]) const {
    unrolled<kCount>([&](int i) { sums[i].fence_operand(); });
    unrolled<kPartSteps>([&](int step) {
      full_[step].wait(0);
      warpgroup_arrive();
      wgmma_tiles<T>(sums[step % kCount], columns_of(weights(step)), columns_of(tokens(step)));
    });
    warpgroup_commit_batch();
    warpgroup_wait();
    unrolled<kCount>([&](int i) { sums[i].fence_operand(); });
  }

  // Only the last part is stored. A total lands on the weights, once all blocks have used theirs.
  __device__ void chain() const {
    __shared__ Mbarrier arrival;
    if (threadIdx.x == 0) arrival.init(1);
    __syncwarp();
    if (threadIdx.x == 0) arrival.arrive_and_expect_tx(kWarpgroupSize * sizeof(Sums));
    __syncwarp();
    auto* const inbox = static_cast<float4*>(__cvta_shared_to_generic(weights(0).address));
    const auto vector = [&](int i) { return inbox + i * kWarpgroupSize + threadIdx.x; };
    const Sums total = multiply_blocks([&](Sums& earlier) {
      cluster_arrive_after_init();
      cluster_wait();
      if (part_ == 0) return;
      arrival.wait_for_peers(0);
      unrolled<Sums::kValues / 4>([&](int i) {
        const float4 four = *vector(i);
        memcpy(&earlier[4 * i], &four, sizeof(four));
      });
    });
    if (part_ + 1 == product_.parts) return store(total);
    unrolled<Sums::kValues / 4>([&](int i) {
      const float* four = total.values + 4 * i;
      st_async(part_ + 1, vector(i), float4{four[0], four[1], four[2], four[3]}, arrival);
    });
  }

  // `start` may replace the zeros that the steps are added to.
  //
  // Lane 4g + t loads the scales of step g % 4, for the tokens that lanes t have. All blocks read
  // the same few, so they must come through the L1.
  template <class Start>
  __device__ Sums multiply_blocks(Start start) const {
    const TensorView<const float>& view = p_.scales.of_tokens;
    const int blocks = p_.scales.blocks;
    const int block = min(part_ * kPartSteps + lane_row() % kPartSteps, blocks - 1);
    const float of_head = p_.scales.of_weights[first_column_ / kHeadDim * blocks + block];
    float of_tokens[Sums::kValues / 2];
    unrolled<Sums::kValues / 2>([&](int i) {
      const int token = min(token_of(i / 2 * 4 + i % 2), p_.tokens - 1);
      of_tokens[i] = view.data[token * view.strides[0] + block * view.strides[1]];
    });
    Sums steps[kPartSteps] = {}, total = {};
    multiply(steps);
    start(total);
    unrolled<kPartSteps * Sums::kValues / 2>([&](int n) {
      const int step = n / (Sums::kValues / 2), i = n % (Sums::kValues / 2);
      const float factor = __shfl_sync(kAllLanes, of_tokens[i] * of_head, 4 * step + lane_part());
      unrolled<2>([&](int half) {
        const int at = i / 2 * 4 + 2 * half + i % 2;
        total[at] = fmaf(steps[step][at], factor, total[at]);
      });
    });
    return total;
  }

  __device__ void store(const Sums& total) const {
    auto* sums =
        reinterpret_cast<Sum<T>*>(product_.sums) + part_ * product_.columns + first_column_;
    const int pitch = product_.parts * product_.columns;
    unrolled<Sums::kValues>([&](int i) {
      if (token_of(i) < p_.tokens) sums[token_of(i) * pitch + m_tile_row(i / 2 % 2)] = total[i];
    });
  }

  const FewParams& p_;
  const FewProduct& product_;
  Mbarrier (&full_)[kPartSteps];
  const int part_, first_column_;
};

template <class T, int kTokens, bool kChains>
__global__ void __launch_bounds__(kWarpgroupSize, 4)
    multiply_few(const __grid_constant__ FewParams p) {
  __shared__ Mbarrier full[kPartSteps];
  static_assert(kPartSteps == kConsumerWarps);
  if (lane_index() == 0) full[warp_index()].init(1);
  fence_barrier_init();
  __syncthreads();
  if (const int index = blockIdx.x - first_query_piece<kChains>(p); index < 0) {
    if (kChains && blockIdx.x >= count_pieces(p.of_x)) return;
    Piece<bf16, kTokens>(p, p.of_x, full, blockIdx.x).run();
  } else {
    Piece<T, kTokens, kChains>(p, p.of_q_norm, full, index).run();
  }
}

template <class T, bool kChains>
Kernel<FewParams> configure(const FewParams& p) {
  const int tokens = p.tokens <= 16 ? 16 : 32, rows = kPartSteps * (kMTileRows + tokens);
  return {tokens == 16 ? multiply_few<T, 16, kChains> : multiply_few<T, 32, kChains>,
          {first_query_piece<kChains>(p) + count_pieces(p.of_q_norm), kWarpgroupSize,
           rows * SmemTile::kRowBytes + SmemTile::kAlignment, kChains ? p.of_q_norm.parts : 1}};
}

}  // namespace

Kernel<FewParams> multiply_few_kernel(const FewParams& p, Operands operands) {
  if (operands == Operands::kInt8) return configure<int8_t, false>(p);
  const bool chains = p.is_ordered && p.of_q_norm.parts > 1;
  return chains ? configure<e4m3, true>(p) : configure<e4m3, false>(p);
}

}  // namespace tilewright::indexer
