// Takes states through maps `S -> Phi S + P`, in fp32: those of a sequence's pieces (see
// prefill/pieces.cuh), or those of context parallel.
//
// A block takes groups of eight columns of one state through all its steps. Each warp multiplies by
// 16 rows of Phi^T, and then adds up the warps' parts of one column.
#include "csrc/common/cuda/ptx/mma.cuh"
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/pieces.cuh"

namespace tilewright::gated_delta_rule {
namespace {

using namespace prefill;

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kGroupsPerState = kDim / kWarps;

__device__ __forceinline__ void add_scaled(float4& sum, float factor, float4 x) {
  sum = {fmaf(factor, x.x, sum.x), fmaf(factor, x.y, sum.y), fmaf(factor, x.z, sum.z),
         fmaf(factor, x.w, sum.w)};
}

// Matrices [column, K] of one head, a stride apart.
struct Matrices {
  float* first;
  int64_t stride;

  __device__ float4* vector(int number, int column) const {
    return reinterpret_cast<float4*>(first + number * stride + column * kDim) + lane_index();
  }
};

// `states` may be the P of `maps`. Columns from 128 on are those of a Phi, so they get no P.
__device__ void walk(Matrices start, Matrices maps, Matrices states, int steps, int first_group,
                     int groups) {
  constexpr int kLaneK = kDim / kWarps;
  __shared__ float4 state[kWarps][kWarpSize], parts[kWarps][kWarps][kWarpSize];
  const int warp = warp_index(), lane = lane_index();
  const auto column_of = [&](int group) { return (first_group + group) * kWarps + warp; };
  float4 phi[kLaneK], next_phi[kLaneK], next_p = {}, own;

  // A step's state is one that this thread has written.
  const auto read = [&](int step, int group) {
    const int column = column_of(group);
    if (column < kDim) next_p = __ldcg(maps.vector(step, column));
    if (!step || groups > 1)
      own = __ldcg(step ? states.vector(step - 1, column) : start.vector(0, column));
  };
  const auto read_phi = [&](int step) {
    unrolled<kLaneK>(
        [&](int i) { next_phi[i] = __ldcg(maps.vector(step, kDim + warp * kLaneK + i)); });
  };

  read(0, 0), read_phi(0);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    unrolled<kLaneK>([&](int i) { phi[i] = next_phi[i]; });
#pragma unroll 1
    for (int group = 0; group < groups; ++group) {
      float4 sum = next_p;
      state[warp][lane] = own;
      const bool wraps = group + 1 == groups;
      if (step + wraps < steps) read(step + wraps, wraps ? 0 : group + 1);
      if (!group && step + 1 < steps) read_phi(step + 1);
      __syncthreads();
#pragma unroll
      for (int other = 0; other < kWarps; ++other) {
        const float* factors = &state[other][warp * kLaneK / 4].x;
        float4 part = {};
        unrolled<kLaneK>([&](int i) { add_scaled(part, factors[i], phi[i]); });
        parts[other][warp][lane] = part;
      }
      __syncthreads();
      unrolled<kWarps>([&](int other) { add_scaled(sum, 1.0f, parts[warp][other][lane]); });
      *states.vector(step, column_of(group)) = sum;
      if (groups == 1) own = sum;
    }
  }
}

// Blocks take the parts of the cut sequences' states in turn.
__global__ void __launch_bounds__(kThreads) join(const __grid_constant__ PrefillParams p) {
  pdl_launch_dependents();
  pdl_wait();
  const int parts = p.heads * kGroupsPerState;
  for (int first = 0, cuts, part = blockIdx.x; first < p.most_cuts; first += cuts, part -= parts) {
    cuts = read_cut(p, first).count;
    if (!cuts) return;
    for (; part < parts; part += gridDim.x) {
      const int head = part / kGroupsPerState;
      const Matrices maps = {map_column(p, first + 1, head, 0), p.states[kMaps].view.strides[0]};
      if (cuts > 1)
        walk({map_column(p, first, head, 0)}, maps, maps, cuts - 1, part % kGroupsPerState, 1);
    }
  }
}

__host__ __device__ int blocks_per_head(const ChainParams& p) {
  return p.columns / kWarps / p.groups;
}

__global__ void __launch_bounds__(kThreads) chain(const __grid_constant__ ChainParams p) {
  pdl_launch_dependents();
  const int state = blockIdx.x / blocks_per_head(p), sequence = state / p.heads,
            head = state % p.heads;
  const auto steps_of = [&](const TensorView<float>& view) -> Matrices {
    return {view.data + sequence * view.strides[0] + head * view.strides[2], view.strides[1]};
  };
  pdl_wait();
  walk({p.start.data + sequence * p.start.strides[0] + head * p.start.strides[1]}, steps_of(p.maps),
       steps_of(p.states), p.steps, blockIdx.x % blocks_per_head(p) * p.groups, p.groups);
}

}  // namespace

Kernel<PrefillParams> join_kernel(const PrefillParams& p) {
  const int resident = Kernel<PrefillParams>(join, {1, kThreads}).resident_clusters();
  const int64_t parts = int64_t{kGroupsPerState} * p.heads * p.sequences;
  return {join, {std::min<int64_t>(parts, resident), kThreads}};
}

Kernel<ChainParams> chain_kernel(const ChainParams& p) {
  return {chain, {int64_t{p.sequences} * p.heads * blocks_per_head(p), kThreads}};
}

}  // namespace tilewright::gated_delta_rule
