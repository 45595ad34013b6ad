// The top-k's first kernel: the radix keys of a batch of queries, on the int8 tensor cores.
//
// A block keeps a tile of neighbouring queries in shared memory, and streams one part of their
// sequence's keys past them. A tile that spans several sequences takes them in turn. Four warps
// bring the keys (topk/loader.cuh), and each other warpgroup scores some of the queries
// (topk/team.cuh), so that one multiplies while another adds up heads.
//
// What lies past a query's own position is left for the selection to ignore.
#include "csrc/indexer/cuda/topk/loader.cuh"
#include "csrc/indexer/cuda/topk/team.cuh"

namespace tilewright::indexer {
namespace topk {

template <class C>
__global__ void __launch_bounds__(C::kThreads, 512 / C::kThreads)
    score(const __grid_constant__ TopKParams p) {
  __shared__ Stage stages[kStages];
  __shared__ Owner owners[C::kQueries];
  __shared__ alignas(8) float weights[C::kTeams][kTeamColumns];
  release_successor();
  if (threadIdx.x < kStages) {
    stages[threadIdx.x].filled.init(kWarpSize);
    stages[threadIdx.x].emptied.init(C::kTeams * kWarpgroupSize);
  }
  if (threadIdx.x == kWarpSize && p.plan.keys_in_copy) prefetch_map(p.key_map);
  if (threadIdx.x < C::kQueries) owners[threadIdx.x] = {};
  fence_barriers();
  __syncthreads();

  const Tile<C> tile(p, owners);
  const int index = uniform(warpgroup_index()) - 1;
  Team<C> team(tile, stages, index);
  wait_for_predecessor();
  if (index >= 0) team.load_queries(weights[index]);
  tile.find_owners();
  __syncthreads();
  if (tile.part == 0 && threadIdx.x < tile.queries())
    p.visible[tile.first_row + threadIdx.x] = owners[threadIdx.x].visible;
  index >= 0 ? team.run(weights[index]) : Loader<C>(tile, stages).run();
}

template <class C>
Kernel<TopKParams> configure(const TopKParams& p, int device) {
  const int64_t tiles = ceil_div(p.rows, C::kQueries);
  return {score<C>, {tiles * p.plan.parts, C::kThreads, C::kSharedBytes}, device};
}

template <int kHeads>
Kernel<TopKParams> configure_teams(const TopKParams& p, int device) {
  return p.plan.teams == 1 ? configure<Config<kHeads, 1>>(p, device)
                           : configure<Config<kHeads, 3>>(p, device);
}

}  // namespace topk

Kernel<TopKParams> score_kernel(const TopKParams& p, int device) {
  return p.heads <= 32 ? topk::configure_teams<32>(p, device)
                       : topk::configure_teams<kMaxHeads>(p, device);
}

}  // namespace tilewright::indexer
