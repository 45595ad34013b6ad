// The first kernel: x times `wk` and `w_proj`. A unit of its work is a tile of tokens, over one
// part of K, for all the columns or a slice of them. Each consumer takes an M tile of the tile.
//
// Tensor cores truncate their running sum, which shows in a head weight that nearly cancels. So
// they sum one run of K at a time, and the runs are added outside them, in order. One part of all
// the runs then gives the bits that a part for each run does.
#include "csrc/common/cuda/ptx/ld_st.cuh"
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/indexer/cuda/prolog/roles.cuh"

namespace tilewright::indexer {
namespace {

constexpr int kPipelineRows = 5 * (kConsumers * kMTileRows + kSumColumns);
constexpr int kStageK = SmemTile::kColumns;

struct Unit {
  Tile tile;
  int part, first_run, end_run, first_column;

  __device__ static int count(const ProjectParams& p) {
    return ceil_div(p.tokens, p.plan.rows) * p.plan.parts * p.plan.slices;
  }

  // Like the last tile, the last slice moves back to end with the weights.
  __device__ Unit(const ProjectParams& p, int index)
      : tile(index / p.plan.slices / p.plan.parts, p.plan.rows, p.tokens),
        part(index / p.plan.slices % p.plan.parts),
        first_run(part * p.runs / p.plan.parts),
        end_run((part + 1) * p.runs / p.plan.parts),
        first_column(Tile(index % p.plan.slices, p.unit_columns, p.columns).first_token) {}
};

// The second kernel reads the call's inputs without waiting, so it may only start after this wait.
__device__ __forceinline__ void wait_then_release() {
  pdl_wait();
  pdl_launch_dependents();
}

__device__ __forceinline__ void load(const ProjectParams& p, OperandPipeline at) {
  if (elect_one()) prefetch_tensor_maps(p.x, p.weights);
  for (int index = blockIdx.x; index < Unit::count(p); index += gridDim.x) {
    const Unit unit(p, index);
    wait_then_release();
    const int end = unit.end_run * kRunK;
    for (int first_k = unit.first_run * kRunK; first_k < end; first_k += kStageK, at.advance()) {
      Mbarrier& full = at.producer_acquire(p.plan.rows + p.unit_columns);
      if (elect_one()) {
        tma_load(at.weights(), p.weights, Coord3{0, unit.first_column, first_k}, full);
        tma_load(at.tokens(), p.x, Coord3{0, unit.tile.first_token, first_k}, full);
      }
    }
  }
}

// Those of both kernels, while the kernel ahead still runs. That pays when reading them is most of
// the work. It stops short where it would keep a few blocks from ending.
__device__ __forceinline__ void prefetch_weights(const ProjectParams& p) {
  constexpr int kFirstThread = (kProducerWarp + 1) * kWarpSize, kLanes = kThreads - kFirstThread;
  constexpr int kBytesOfRequest = 64, kMaxRequests = 100;
  const int first = (blockIdx.x * kLanes + threadIdx.x - kFirstThread) * kBytesOfRequest;
  const int step = gridDim.x * kLanes * kBytesOfRequest;
#pragma unroll
  for (const Span& span : p.all_weights) {
    const int end = min(span.bytes, kMaxRequests * step);
    for (int at = first; at < end; at += step) prefetch_line(span.data + at);
  }
}

template <int kColumns>
__device__ __forceinline__ void add_run(Accumulator<kColumns>& total, OperandPipeline& at,
                                        int first_row) {
  Accumulator<kColumns> acc;
  Mbarrier* previous = nullptr;
#pragma unroll
  for (int step = 0; step < kRunK / kStageK; ++step, at.advance()) {
    at.consumer_wait();
    warpgroup_arrive();
    wgmma_tiles<bf16>(acc, columns_of(at.tokens().below(first_row)), columns_of(at.weights()),
                      step);
    warpgroup_commit_batch();
    if (step) {
      warpgroup_wait<1>();
      previous->arrive_as_warp();
    }
    previous = &at.stage().empty;
  }
  warpgroup_wait();
  acc.fence_operand();
  previous->arrive_as_warp();
  total += acc;
}

// In the order of `place_of_sum`.
template <int kColumns>
__device__ __forceinline__ void store(const ProjectParams& p, const Unit& unit, int first_row,
                                      const Accumulator<kColumns>& total) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + m_tile_row(half);
    if (!unit.tile.owns(row)) continue;
    const int64_t token = unit.tile.first_token + row;
    float* target = p.sums + (token * p.plan.parts + unit.part) * kSumColumns;
    float4* vectors = reinterpret_cast<float4*>(target + unit.first_column) + lane_part();
#pragma unroll
    for (int block = 0; block < kColumns / 16; ++block) {
      const float *left = total.pair(block, half), *right = total.pair(block, half + 2);
      vectors[4 * block] = {left[0], left[1], right[0], right[1]};
    }
  }
}

template <int kColumns>
__device__ __forceinline__ void multiply_units(const ProjectParams& p, OperandPipeline at,
                                               int first_row) {
  for (int index = blockIdx.x; index < Unit::count(p); index += gridDim.x) {
    const Unit unit(p, index);
    wait_then_release();
    Accumulator<kColumns> total = {};
    for (int run = unit.first_run; run < unit.end_run; ++run) add_run(total, at, first_row);
    store(p, unit, first_row, total);
  }
}

template <int kColumns>
__global__ void __launch_bounds__(kThreads, 1) project(const __grid_constant__ ProjectParams p) {
  __shared__ Stages stages;
  const int warp = uniform(warp_index()), consumers = ceil_div(p.plan.rows, kMTileRows);
  init(stages, consumers * kConsumerWarps);
  fence_barrier_init();
  __syncthreads();

  if (warp < kProducerWarp) {
    warpgroup_reg_alloc<kConsumerRegisters>();
    const int consumer = warp / kConsumerWarps;
    if (consumer < consumers)
      multiply_units<kColumns>(p, OperandPipeline(stages, p.pipeline), consumer * kMTileRows);
  } else {
    warpgroup_reg_dealloc<kProducerRegisters>();
    if (warp == kProducerWarp) {
      load(p, OperandPipeline(stages, p.pipeline));
    } else if (p.tokens <= kMTileRows) {
      prefetch_weights(p);
    }
  }
}

}  // namespace

Kernel<ProjectParams> project_kernel(ProjectParams& p) {
  p.pipeline = pipeline_shape(kPipelineRows, round_up(p.plan.rows, 8), kSumColumns / p.plan.slices);
  constexpr int kBytes = kPipelineRows * SmemTile::kRowBytes + SmemTile::kAlignment;
  return {p.plan.slices == 1 ? project<kSumColumns> : project<kSliceColumns>,
          {p.plan.blocks, kThreads, kBytes}};
}

}  // namespace tilewright::indexer
