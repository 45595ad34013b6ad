// The first kernel: x times `wk` and `w_proj`. A unit of its work is a tile of tokens, over one
// part of the depth, for all the columns or a slice of them. Each team takes a slab of the tile.
//
// Tensor cores truncate their running sum, which shows in a head weight that nearly cancels. So
// they sum one run of the depth at a time, and the runs are added outside them, in order. One part
// of all the runs then gives the bits that a part for each run does.
#include "csrc/common/cuda/memory.cuh"
#include "csrc/indexer/cuda/products.cuh"
#include "csrc/indexer/cuda/prolog/ring.cuh"

namespace tilewright::indexer {
namespace {

constexpr int kRingRows = 5 * (kTeams * kSlabRows + kSumColumns);
constexpr int kStageDepth = Panel::kColumns;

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
  wait_for_predecessor();
  release_successor();
}

__device__ __forceinline__ void load(const ProjectParams& p, Cursor at) {
  if (is_elected()) prefetch_map(p.x), prefetch_map(p.weights);
  for (int index = blockIdx.x; index < Unit::count(p); index += gridDim.x) {
    const Unit unit(p, index);
    wait_then_release();
    const int end = unit.end_run * kRunDepth;
    for (int depth = unit.first_run * kRunDepth; depth < end; depth += kStageDepth, at.advance()) {
      Barrier& filled = at.claim(p.plan.rows + p.unit_columns);
      if (is_elected()) {
        copy_panel(at.weights(), p.weights, MatrixCorner{0, unit.first_column, depth}, filled);
        copy_panel(at.tokens(), p.x, MatrixCorner{0, unit.tile.first_token, depth}, filled);
      }
    }
  }
}

// Those of both kernels, while the kernel ahead still runs. That pays when reading them is most of
// the work. It stops short where it would keep a few blocks from ending.
__device__ __forceinline__ void prefetch_weights(const ProjectParams& p) {
  constexpr int kFirstThread = (kLoaderWarp + 1) * kWarpSize, kLanes = kThreads - kFirstThread;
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
__device__ __forceinline__ void add_run(Accumulator<kColumns>& total, Cursor& at, int first_row) {
  Accumulator<kColumns> sums;
  Barrier* previous = nullptr;
#pragma unroll
  for (int step = 0; step < kRunDepth / kStageDepth; ++step, at.advance()) {
    at.await_filled();
    begin_products();
#pragma unroll
    for (int k = 0; k < kProductsInStage; ++k) {
      multiply(sums, columns_of(at.tokens().below(first_row), k), columns_of(at.weights(), k),
               step || k);
    }
    commit_products();
    if (step) {
      await_products<1>();
      previous->arrive_as_warp();
    }
    previous = &at.emptied();
  }
  await_products();
  sums.pin();
  previous->arrive_as_warp();
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) total.quads[i / 4][i % 4] += sums.quads[i / 4][i % 4];
}

// Of each 16 columns, vector t gets columns 2t, 2t + 1, 2t + 8 and 2t + 9.
template <int kColumns>
__device__ __forceinline__ void store(const ProjectParams& p, const Unit& unit, int first_row,
                                      const Accumulator<kColumns>& total) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + slab_row(half);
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
__device__ __forceinline__ void multiply_units(const ProjectParams& p, Cursor at, int first_row) {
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
  __shared__ Ring ring;
  const int warp = uniform(warp_index()), teams = ceil_div(p.plan.rows, kSlabRows);
  if (warp == 0) ring.init(teams);
  fence_barriers();
  __syncthreads();

  if (warp < kLoaderWarp) {
    raise_registers<kTeamRegisters>();
    const int team = warp / kTeamWarps;
    if (team < teams) multiply_units<kColumns>(p, Cursor(ring, p.ring), team * kSlabRows);
  } else {
    lower_registers<kLoaderRegisters>();
    if (warp == kLoaderWarp) {
      load(p, Cursor(ring, p.ring));
    } else if (p.tokens <= kSlabRows) {
      prefetch_weights(p);
    }
  }
}

}  // namespace

Kernel<ProjectParams> project_kernel(ProjectParams& p, int device) {
  p.ring = ring_shape(kRingRows, round_up(p.plan.rows, 8), kSumColumns / p.plan.slices);
  constexpr int kBytes = kRingRows * Panel::kRowBytes + Panel::kAlignment;
  return {p.plan.slices == 1 ? project<kSumColumns> : project<kSliceColumns>,
          {p.plan.blocks, kThreads, kBytes},
          device};
}

}  // namespace tilewright::indexer
