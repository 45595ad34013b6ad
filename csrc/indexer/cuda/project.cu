// The first kernel: all of the queries, and the parts of the sums for keys and head weights.
//
// A block stays on its SM and works through units (schedule.cuh). One thread loads (loader.cuh)
// into rings (ring.cuh), and two warpgroups, the teams, multiply (keys.cuh, then queries.cuh).
#include "csrc/indexer/cuda/keys.cuh"
#include "csrc/indexer/cuda/loader.cuh"
#include "csrc/indexer/cuda/queries.cuh"

namespace tilewright::indexer {
namespace {

constexpr int kTeamThreads = kTeams * kWarpgroupSize;
constexpr int kThreads = kTeamThreads + kWarpgroupSize;

__device__ __forceinline__ void init_barriers(const ProjectParams& p, Shared& shared) {
  shared.keys.init(kTeamWarps * key_teams(p));
  shared.queries.init(kTeamWarps * p.plan.cluster);
  shared.hadamard_landed.init(1);
  for (Barrier& turn : shared.turns) turn.init(kWarpgroupSize);
  fence_async_proxy();
}

__device__ __forceinline__ void prefetch_maps(const ProjectParams& p) {
  prefetch_map(p.x), prefetch_map(p.key_weights), prefetch_map(p.q_norm);
  prefetch_map(p.query_weights), prefetch_map(p.cos), prefetch_map(p.sin), prefetch_map(p.hadamard);
}

// The first blocks are those that may find a free SM while the kernel ahead still runs.
__device__ __forceinline__ void prefetch_weights(const ProjectParams& p) {
  if (blockIdx.x >= p.plan.prefetchers) return;
  const int piece = p.plan.knob;
  const int lanes = piece > 128 ? 32 : 96;
  const int lane = threadIdx.x - kTeamThreads - 32;
  if (lane >= lanes) return;
  const int first = piece > 128 ? lane * p.plan.prefetchers + blockIdx.x : blockIdx.x * lanes + lane;
#pragma unroll
  for (const Span& span : p.weights) {
    for (int64_t at = first * piece; at < span.bytes; at += p.plan.prefetchers * lanes * piece) {
      if (piece > 128) prefetch(span.data + at, min(int64_t{piece}, span.bytes - at));
      else prefetch_line(span.data + at);
    }
  }
}

__device__ __forceinline__ void teams_sync() {
  asm volatile("bar.sync %0, %1;" ::"n"(1 + kTeams), "n"(kTeamThreads) : "memory");
}

template <int kSlabs, bool kNeox>
__global__ void __launch_bounds__(kThreads, 1) project(const __grid_constant__ ProjectParams p) {
  __shared__ Shared shared;
  release_successor();
const auto& p_ = p; TRACE(0, threadIdx.x == 0) // TRACE
  if (threadIdx.x == 0) init_barriers(p, shared);
  if (threadIdx.x == kTeamThreads) prefetch_maps(p);
  __syncthreads();
  cluster_announce_barriers();
  cluster_await_barriers();

  const int team = __shfl_sync(kAllLanes, warpgroup_index(), 0);
  if (team < kTeams) {
    raise_registers<232>();
    if (team < key_teams(p)) KeyTeam(p, shared.keys, team).run();
    teams_sync();
    QueryTeam<kSlabs, kNeox>(p, shared, team).run();
  } else {
    lower_registers<40>();
    if (threadIdx.x == kTeamThreads) {
      QueryLoader queries(p, shared);
      wait_for_predecessor();
TRACE(1, true) // TRACE
      load_key_units(p, shared.keys);
      queries.run();
    } else if (threadIdx.x >= kTeamThreads + kWarpSize) {
      prefetch_weights(p);
TRACE(9, threadIdx.x == kTeamThreads + 32) // TRACE
    }
  }
  if (p.plan.cluster > 1) {  // no block may end while the other can still reach its barriers
    __syncwarp();
    cluster_announce_barriers();
    cluster_await_barriers();
  }
}

}  // namespace

Kernel<ProjectParams> project_kernel(const Plan& plan, bool is_neox, int device) {
  const Kernel<ProjectParams>::Function variants[2][2] = {{project<1, false>, project<1, true>},
                                                          {project<2, false>, project<2, true>}};
  return {variants[plan.query_rows > kSlabRows][is_neox],
          {plan.blocks, kThreads, kSharedBytes, plan.cluster},
          device};
}

}  // namespace tilewright::indexer
