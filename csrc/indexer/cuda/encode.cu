// The second kernel: makes the queries (prolog/queries.cuh), and finishes the keys and head weights
// from the first kernel's sums (prolog/keys.cuh).
//
// It starts beside the first kernel, which by then has waited for all earlier work in the stream.
// So only the keys wait, and they make the end of this kernel imply the end of that one.
#include "csrc/indexer/cuda/prolog/keys.cuh"
#include "csrc/indexer/cuda/prolog/queries.cuh"

namespace tilewright::indexer {
namespace {

// The teams and the loader's warp meet here. Those that only `announce` do not wait.
enum Meeting { kBarriersReady = 1 + kTeams, kKeysFinished };
constexpr int kMeetingThreads = (kLoaderWarp + 1) * kWarpSize;

__device__ __forceinline__ void announce(Meeting meeting) {
  reach_meeting(meeting, kMeetingThreads);
}
__device__ __forceinline__ void await(Meeting meeting) { await_meeting(meeting, kMeetingThreads); }

static_assert(kKeyPanelRows <= kRingRows);

template <bool kNeox, bool kMixes>
__global__ void __launch_bounds__(kThreads, 1) encode(const __grid_constant__ EncodeParams p) {
  __shared__ QueryMemory memory;
  __shared__ KeyBarriers keys;
  const int warp = uniform(warp_index());
  const int late_block = blockIdx.x - p.plan.early_blocks;
  // With few tokens, the next kernel's prefetches would slow this one's loads, so it starts later.
  if (late_block >= 0 || p.slabs > 1) release_successor();
  if (warp >= kLoaderWarp) {
    if (warp == kLoaderWarp + 1 && is_elected()) {
      prefetch_map(p.weights), prefetch_map(p.q_norm), prefetch_map(p.cos), prefetch_map(p.sin);
      prefetch_map(p.hadamard);
    }
    lower_registers<kLoaderRegisters>();
    if (warp > kLoaderWarp) return;
    memory.init(), keys.init();
    fence_barriers();
    __syncwarp();
    announce(kBarriersReady);
    if (late_block >= 0) {
      if (p.keys.mixes && is_elected()) {
        load_hadamard(key_hadamard(), p.hadamard, 1, keys.hadamard_landed);
      }
      __syncwarp();
      await(kKeysFinished);
    }
    load_queries<kMixes>(p, memory);
    release_successor();
  } else {
    raise_registers<kTeamRegisters>();
    const int team = warp / kTeamWarps;
    await(kBarriersReady);
    if (late_block >= 0) {
      KeyTeam<kNeox>(p.keys, keys, team).run(kTeams * late_block + team);
      fence_async_proxy();
      announce(kKeysFinished);
    }
    QueryTeam<kNeox, kMixes>(p, memory, team).run();
  }
}

}  // namespace

Kernel<EncodeParams> encode_kernel(EncodeParams& p, bool is_neox, bool mixes, int device) {
  p.ring = ring_shape(kRingRows, (p.plan.double_units ? 2 : 1) * slab_pitch(p.plan), kHeadDim);
  constexpr int kBytes = kQueryRows * Panel::kRowBytes + Panel::kAlignment;
  const Kernel<EncodeParams>::Function variants[2][2] = {
      {encode<false, false>, encode<false, true>}, {encode<true, false>, encode<true, true>}};
  return {variants[is_neox][mixes], {p.plan.blocks, kThreads, kBytes}, device};
}

}  // namespace tilewright::indexer
