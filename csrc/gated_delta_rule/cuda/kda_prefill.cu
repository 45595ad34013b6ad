// The prefill of Kimi delta attention.
//
// A block of the scan takes one head of one sequence at a time. Its four warpgroups form a pipeline
// (kda/stages.cuh), which runs on from one into the next:
//
//   producers       bring the inputs, and write the outputs           kda/producer.cuh
//   two preparers   make the chunks' records, in turn                 kda/preparer.cuh
//   state           the only part that must go chunk by chunk         kda/state.cuh
//
// Preparing is most of the work, so a long sequence would keep a few blocks busy long after the
// rest. An earlier kernel spreads its records over the whole GPU, and the scan only copies them.
// Two blocks may then share its columns. Where half of the SMs would idle, two share a short one
// too, and both prepare its records. The bits are the same in every case.
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/gated_delta_rule/cuda/kda/preparer.cuh"
#include "csrc/gated_delta_rule/cuda/kda/producer.cuh"
#include "csrc/gated_delta_rule/cuda/kda/state.cuh"

namespace tilewright::gated_delta_rule::kda {
namespace {

constexpr int kScanThreads = (2 + kPreparers) * kWarpgroupSize;

// Blocks take the records of long sequences in turn.
template <bool kIsWide>
__global__ void __launch_bounds__(kWarpgroupSize, 3)
    kda_prepare_kernel(const __grid_constant__ KdaParams p) {
  using prefill::Sequence;
  __shared__ Inputs inputs;
  __shared__ Workspace workspace;
  __builtin_assume(threadIdx.x < kWarpgroupSize);
  const StagedRecord record(0);
  pdl_launch_dependents();
  if (threadIdx.x == 0) inputs.loaded.init(kWarpSize);
  fence_barrier_init();
  __syncthreads();
  pdl_wait();
  const bool moves = warp_in_group() == 0;
  int turn = blockIdx.x, phase = 0;
#pragma unroll 1
  for (int first = 0; first < p.sequences; first += kWarpSize) {
    const int own = first + lane_index();
    const bool is_long = own < p.sequences && run_of(Sequence(p, own), 0).tokens > p.long_above;
#pragma unroll 1
    for (uint32_t left = __ballot_sync(kAllLanes, is_long); left; left &= left - 1) {
      Run run = uniform(run_of(Sequence(p, first + __ffs(left) - 1), 0));
      Record* const records = p.records + int64_t{first_slot(p, run)} * p.heads;
#pragma unroll 1
      for (; turn < run.chunks() * p.heads; turn += gridDim.x) {
        run.head = turn % p.heads;
        if (moves)
          fetch(p, run.from_chunk(turn / p.heads), inputs, record, [] { tma_store_wait<0>(); });
        inputs.loaded.wait(phase++);
        Preparer<kIsWide>(p, inputs, workspace, record).run();
        __syncthreads();
        if (moves && elect_one()) tma_store_1d(records + turn, record.address, kRecordBytes);
      }
      turn -= run.chunks() * p.heads;
    }
  }
  tma_store_wait<0>();
}

template <bool kIsWide>
__device__ __forceinline__ void prepare_records(const KdaParams& p, Chunks at,
                                                Workspace& workspace) {
#pragma unroll 1
  for (;; at.advance(kPreparers)) {
    Inputs& inputs = at.stage().inputs;
    Mbarrier& full = at.producer_acquire();  // the other preparer had the phase before
    inputs.loaded.wait(at.phase());
    const int tokens = uniform(inputs.tokens);
    if (tokens == Inputs::kEnd) return;
    if (tokens != Inputs::kPrepared)
      Preparer<kIsWide>(p, inputs, workspace, StagedRecord(at.index())).run();
    full.arrive();
  }
}

// The warpgroups may have 512 registers for each thread in all.
template <bool kIsWide>
__global__ void __launch_bounds__(kScanThreads, 1)
    kda_scan_kernel(const __grid_constant__ KdaParams p) {
  __shared__ Stage stages[kStages];
  __shared__ PipelineStage value_tiles[kValueTiles];
  __shared__ Workspace workspaces[kPreparers];
  pdl_launch_dependents();
  if (threadIdx.x < kStages) {
    stages[threadIdx.x].init(kWarpgroupSize, kWarpgroupSize);
    stages[threadIdx.x].inputs.loaded.init(kWarpSize);
  }
  if (threadIdx.x < kValueTiles) value_tiles[threadIdx.x].init(kWarpSize, kWarpgroupSize);
  if (threadIdx.x == kWarpSize && p.tokens)
    prefetch_tensor_maps(p.g_map, p.q_map, p.k_map, p.v_map);
  fence_barrier_init();
  __syncthreads();
  pdl_wait();
  const uint32_t role = uniform(warpgroup_index());
  if (role < kPreparers) {
    prepare_records<kIsWide>(p, {stages, {role}}, workspaces[role]);
  } else if (role == kPreparers) {
    warpgroup_reg_alloc<224>();
    State(p, stages, value_tiles).run();
  } else {
    warpgroup_reg_dealloc<32>();
    if (const uint32_t warp = warp_in_group(); warp < kPreparers) {
      produce(p, {stages, {warp}});
    } else {
      ValueMover(p, value_tiles, warp - kPreparers).run();
    }
  }
}

}  // namespace

Kernel<KdaParams> prepare_kernel(const Params& p, int blocks) {
  return {p.g.is_wide ? kda_prepare_kernel<true> : kda_prepare_kernel<false>,
          {blocks, kWarpgroupSize, kRecordBytes + SmemTile::kAlignment}};
}

Kernel<KdaParams> scan_kernel(const Params& p, int blocks) {
  constexpr int kBytes = kStages * kRecordBytes + kValueTiles * kTileBytes + SmemTile::kAlignment;
  return {p.g.is_wide ? kda_scan_kernel<true> : kda_scan_kernel<false>,
          {blocks, kScanThreads, kBytes}};
}

}  // namespace tilewright::gated_delta_rule::kda
