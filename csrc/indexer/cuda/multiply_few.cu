// The first kernel for a few tokens, whose time goes into reading the weights. So each block takes
// a piece that it can ask for at once: 64 columns of `w_qb`, or of `wk` and `w_proj`, over one part
// of K. The columns are its MMAs' rows. finish_few.cu adds the parts.
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/indexer/cuda/prolog/quantiser.cuh"
#include "csrc/indexer/cuda/prolog/roles.cuh"

namespace tilewright::indexer {
namespace {

constexpr int kGroupTokens = 16;  // in one MMA

constexpr int step_rows(int tokens) { return kMTileRows + round_up(tokens, kGroupTokens); }
constexpr int count_pieces(const FewProduct& product) {
  return product.parts * product.columns / kMTileRows;
}

template <class T>
class Piece {
 public:
  __device__ Piece(const FewParams& p, const FewProduct& product, unsigned index)
      : p_(p),
        product_(product),
        part_(index % product.parts),
        first_column_(index / product.parts * kMTileRows) {}

  __device__ void run(Mbarrier* full) const {
    if (uniform(warp_index()) == 0 && elect_one()) load(full);
    __syncwarp();
    pdl_wait();
    if (!(p_.lag & 1)) pdl_launch_dependents();
#pragma unroll 1
    for (int first = 0; first < p_.tokens; first += kGroupTokens) {
      if constexpr (kIsFp8<T>) {
        multiply_blocks(first, full);
      } else {
        multiply(first, full);
      }
    }
  }

 private:
  using Group = Accumulator<kGroupTokens, Sum<T>>;

  __device__ SmemTile weights(int step) const {
    return smem_base().below(step * step_rows(p_.tokens));
  }
  __device__ SmemTile tokens(int step) const { return weights(step).below(kMTileRows); }

  // That of value `i` of a `Group`.
  __device__ static int token_of(int first, int i) {
    return first + i / 4 * 8 + 2 * lane_part() + i % 2;
  }

  __device__ void load(Mbarrier* full) const {
    const auto at = [&](int row, int step) {
      return Coord3{0, row, (part_ * kPartSteps + step) * int(kStageBytes / sizeof(T))};
    };
    prefetch_tensor_maps(product_.tokens);
    unrolled<kPartSteps>([&](int i) {
      full[i].arrive_and_expect_tx((kMTileRows + p_.tokens) * kStageBytes);
      if (p_.lag & 2)
        tma_load(weights(i), product_.weights, at(first_column_, i), full[i]);
      else if (!(p_.lag & 4))
        tma_prefetch(product_.weights, at(first_column_, i));
    });
    pdl_wait();
    unrolled<kPartSteps>([&](int i) {
      if (!(p_.lag & 2)) tma_load(weights(i), product_.weights, at(first_column_, i), full[i]);
      tma_load(tokens(i), product_.tokens, at(0, i), full[i]);
    });
  }

  __device__ void issue(Group& acc, int first, int step, bool add, Mbarrier* full) const {
    full[step].wait(0);
    warpgroup_arrive();
    wgmma_tiles<T>(acc, columns_of(weights(step)), columns_of(tokens(step).below(first)), add);
  }

  __device__ void multiply(int first, Mbarrier* full) const {
    Group total = {};
    total.fence_operand();
    unrolled<kPartSteps>([&](int step) { issue(total, first, step, true, full); });
    warpgroup_commit_batch();
    warpgroup_wait();
    total.fence_operand();
    store(first, total);
  }

  __device__ void multiply_blocks(int first, Mbarrier* full) const {
    // Lane 4g + t loads step g % 4's scales, for the tokens that lanes t have.
    const TensorView<const float>& of_tokens = p_.scales.of_tokens;
    const int blocks = p_.scales.blocks;
    const int block = part_ * kPartSteps + lane_row() % kPartSteps;
    float of_head = 0, own[Group::kValues / 2] = {};
    if (block < blocks) {
      of_head = __ldcg(p_.scales.of_weights + first_column_ / kHeadDim * blocks + block);
      unrolled<Group::kValues / 2>([&](int i) {
        const int token = min(token_of(first, i / 2 * 4 + i % 2), p_.tokens - 1);
        own[i] =
            __ldcg(of_tokens.data + token * of_tokens.strides[0] + block * of_tokens.strides[1]);
      });
    }
    Group steps[kPartSteps] = {}, total = {};
    unrolled<kPartSteps>([&](int step) { steps[step].fence_operand(); });
    unrolled<kPartSteps>([&](int step) { issue(steps[step], first, step, false, full); });
    warpgroup_commit_batch();
    warpgroup_wait();
    unrolled<kPartSteps>([&](int step) {
      steps[step].fence_operand();
      unrolled<Group::kValues / 2>([&](int i) {
        const float factor = __shfl_sync(kAllLanes, own[i] * of_head, 4 * step + lane_part());
        unrolled<2>([&](int half) {
          const int at = i / 2 * 4 + 2 * half + i % 2;
          total[at] = fmaf(steps[step][at], factor, total[at]);
        });
      });
    });
    store(first, total);
  }

  __device__ void store(int first, const Group& total) const {
    auto* sums = reinterpret_cast<Sum<T>*>(product_.sums) + first_column_;
    unrolled<Group::kValues>([&](int i) {
      const int token = token_of(first, i), row = token * product_.parts + part_;
      if (token < p_.tokens) sums[row * product_.columns + m_tile_row(i / 2 % 2)] = total[i];
    });
  }

  const FewParams& p_;
  const FewProduct& product_;
  const int part_, first_column_;
};

template <class T>
__global__ void __launch_bounds__(kWarpgroupSize)
    multiply_few(const __grid_constant__ FewParams p) {
  __shared__ Mbarrier full[kPartSteps];
  if (p.lag & 1) pdl_launch_dependents();
  if (lane_index() == 0) full[warp_index()].init(1);
  fence_barrier_init();
  __syncthreads();
  if (const int index = blockIdx.x - count_pieces(p.of_x); index < 0) {
    Piece<bf16>(p, p.of_x, blockIdx.x).run(full);
  } else {
    Piece<T>(p, p.of_q_norm, index).run(full);
  }
}

}  // namespace

Kernel<FewParams> multiply_few_kernel(const FewParams& p, Operands operands) {
  const int bytes = kPartSteps * step_rows(p.tokens) * SmemTile::kRowBytes + SmemTile::kAlignment;
  return {for_operands(operands, [](auto value) { return multiply_few<decltype(value)>; }),
          {count_pieces(p.of_x) + count_pieces(p.of_q_norm), kWarpgroupSize, bytes}};
}

}  // namespace tilewright::indexer
