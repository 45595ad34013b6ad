// The second kernel: makes the queries (queries.cuh), and finishes the keys and head weights from
// the first kernel's sums (keys.cuh).
//
// It starts beside the first kernel, which by then has waited for all earlier work in the stream.
// So only the keys wait, and they make the end of this kernel imply the end of that one.
#include "csrc/indexer/cuda/keys.cuh"
#include "csrc/indexer/cuda/queries.cuh"

namespace tilewright::indexer {
namespace {

template <bool kNeox>
__global__ void __launch_bounds__(kThreads, 1) encode(const __grid_constant__ EncodeParams p) {
  __shared__ QueryMemory queries;
  __shared__ KeyMemory keys;
  release_successor();
const auto& p_ = p; TRACE(0, threadIdx.x == 0) // TRACE
  const int warp = uniform(warp_index());
  queries.ring.init(1);
  if (threadIdx.x == kWarpSize) {
    queries.hadamard_landed.init(1);
    for (Barrier& turn : queries.turns) turn.init(kWarpgroupSize);
  }
  if (warp == kLoaderWarp && is_elected()) {
    prefetch_map(p.weights), prefetch_map(p.q_norm);
    prefetch_map(p.cos), prefetch_map(p.sin), prefetch_map(p.hadamard);
  }
  fence_async_proxy();
  __syncthreads();

  if (warp < kLoaderWarp) {
    raise_registers<kTeamRegisters>();
    const int team = warp / kTeamWarps;
    const Schedule schedule(p);
    QueryTeam<kNeox>(p, queries, team).run(schedule);
    // The team that would have the next unit is free while the other works on the last.
    if (team == schedule.count() % kTeams) KeyTeam<kNeox>(p.keys, keys).run();
  } else {
    lower_registers<kLoaderRegisters>();
    if (warp == kLoaderWarp) load_queries(p, queries);
  }
}

}  // namespace

Kernel<EncodeParams> encode_kernel(EncodeParams& p, bool is_neox, int device) {
  const int slabs = p.plan.double_units ? 2 : 1;
  p.ring = ring_shape(kRingRows, slabs * slab_pitch(p.plan), kHeadDim);
if (p.knob & 32) p.ring.stages += 1; if (p.knob & 64) p.ring.stages -= 1; // TRACE
  constexpr int kBytes = kQueryRows * Panel::kRowBytes + Panel::kAlignment;
  return {is_neox ? encode<true> : encode<false>, {p.plan.blocks, kThreads, kBytes}, device};
}

}  // namespace tilewright::indexer
