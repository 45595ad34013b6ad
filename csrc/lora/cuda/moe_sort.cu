// Writes the experts' table: a counting sort in shared memory.
//
// Atomics decide the order within a group, on which no result depends.
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/common/cuda/warp.cuh"
#include "csrc/lora/cuda/moe/routes.cuh"

namespace tilewright::lora::moe {
namespace {

constexpr int kMaxThreads = 1024, kMaxCluster = 8;

__device__ void fence() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// The last thread of the first block, which is the likeliest to have no pair.
__device__ bool keeps_header() { return blockIdx.x == 0 && threadIdx.x == blockDim.x - 1; }

__device__ void open_table(const SortParams& p) {
  pdl_wait();
  if (keeps_header()) {
    __stcg(&p.table.header->tiles, Header::kChanging);
    fence();
  }
  if (keeps_header() || blockIdx.x > 0) pdl_launch_dependents();
}

// All threads have written their part, and met since.
__device__ void close_table(const SortParams& p, int tiles) {
  if (!keeps_header()) return;
  p.table.header->pairs = p.pairs;
  fence();
  __stcg(&p.table.header->tiles, tiles);
}

__device__ int count_tiles(const SortParams& p, int pairs) {
  return (pairs + (1 << p.tile_bits) - 1) >> p.tile_bits;
}

// One block, whose threads keep their pairs in registers. The first pair of each group to arrive
// takes room for the group, so that no step visits the groups that have none.
template <int kTurns>
__global__ void __launch_bounds__(kMaxThreads, 1) sort_few(const __grid_constant__ SortParams p) {
  extern __shared__ int sizes[];
  __shared__ int order[kTurns * kMaxThreads];  // scattered stores to global memory are slow
  __shared__ uint32_t taken;  // tiles in the high half, and places in `order` in the low
  uint32_t* const starts = reinterpret_cast<uint32_t*>(sizes + p.groups);  // likewise
  Routes routes(p);
  for (int group = threadIdx.x; group < p.groups; group += blockDim.x) sizes[group] = 0;
  taken = 0;
  __syncthreads();

  open_table(p);
  int groups[kTurns], places[kTurns];
  routes.read(0, groups);
  unrolled<kTurns>(
      [&](int i) { places[i] = groups[i] < 0 ? -1 : atomicAdd(sizes + groups[i], 1); });
  __syncthreads();
  uint32_t needs[kTurns], need = 0, start;
  unrolled<kTurns>([&](int i) {
    const int size = places[i] == 0 ? sizes[groups[i]] : 0;
    need += needs[i] = count_tiles(p, size) << 16 | size;
  });
  const uint32_t through = running_sum(need);
  if (lane_index() == kWarpSize - 1) start = atomicAdd(&taken, through);
  start = __shfl_sync(kAllLanes, start, kWarpSize - 1) + through;
  unrolled<kTurns>([&](int i) {
    if (needs[i]) starts[groups[i]] = start -= needs[i];
  });
  __syncthreads();
  unrolled<kTurns>([&](int i) {
    if (groups[i] < 0) return;
    const int first = starts[groups[i]], place = (first & 0xffff) + places[i];
    const int count = min(sizes[groups[i]] - places[i], 1 << p.tile_bits);
    order[place] = routes.pair(i);
    if (places[i] & ((1 << p.tile_bits) - 1)) return;
    p.table.tiles[(first >> 16) + (places[i] >> p.tile_bits)] = {groups[i], place, count, 0};
  });
  __syncthreads();
  for (int place = threadIdx.x; place < (taken & 0xffff); place += blockDim.x)
    p.table.order[place] = order[place];
  __syncthreads();
  close_table(p, taken >> 16);
}

// The sum over the block's earlier threads.
__device__ int2 sum_before(int2 own) {
  __shared__ int2 of_warps[kMaxThreads / kWarpSize];
  const int2 in_warp = {running_sum(own.x), running_sum(own.y)};
  if (lane_index() == kWarpSize - 1) of_warps[warp_index()] = in_warp;
  __syncthreads();
  const int2 earlier = lane_index() < warp_index() ? of_warps[lane_index()] : int2{};
  return {__reduce_add_sync(kAllLanes, earlier.x) + in_warp.x - own.x,
          __reduce_add_sync(kAllLanes, earlier.y) + in_warp.y - own.y};
}

// From every block's `counts`, finds where this block's pairs of each group go, and writes a share
// of the tiles. Each thread takes one group of a window. Returns how many tiles there are.
__device__ int lay_out(const SortParams& p, int* counts, int* next) {
  __shared__ int2 earlier_windows;
  int2 taken = {};
  for (int window = 0; window < p.groups; window += blockDim.x) {
    const int group = window + threadIdx.x;
    int size = 0, ahead = 0;
    if (group < p.groups) {
      int parts[kMaxCluster];
      unrolled<kMaxCluster>([&](int block) {
        parts[block] = *static_cast<int*>(__cluster_map_shared_rank(counts + group, block));
      });
      unrolled<kMaxCluster>([&](int block) {
        if (block == blockIdx.x) ahead = size;
        size += parts[block];
      });
    }
    const int2 before = sum_before({size, count_tiles(p, size)});
    const int start = taken.x + before.x, tile = taken.y + before.y;
    if (group < p.groups) next[group] = start + ahead;
    if (threadIdx.x == blockDim.x - 1)
      earlier_windows = {start + size, tile + count_tiles(p, size)};
#pragma unroll 1
    for (int i = (blockIdx.x - tile) % kMaxCluster; i << p.tile_bits < size; i += kMaxCluster) {
      const int first = i << p.tile_bits;
      p.table.tiles[tile + i] = {group, start + first, min(size - first, 1 << p.tile_bits), 0};
    }
    __syncthreads();
    taken = earlier_windows;
  }
  return taken.y;
}

// A cluster. Each block counts its own pairs, reads the others' counts, and places its pairs.
template <int kTurns>
__global__ void __launch_bounds__(kMaxThreads, 1) sort_many(const __grid_constant__ SortParams p) {
  extern __shared__ int counts[];
  int* const next = counts + p.groups;
  Routes routes(p);
  for (int group = threadIdx.x; group < p.groups; group += blockDim.x) counts[group] = 0;
  __syncthreads();

  open_table(p);
  int groups[kTurns], turn = -kTurns;
  do {
    routes.read(turn += kTurns, groups);
    for (const int group : groups) {
      if (group >= 0) atomicAdd(counts + group, 1);
    }
  } while (routes.has(turn + kTurns));
  __syncwarp();
  cluster_sync();
  const int tiles = lay_out(p, counts, next);
  while (true) {
    unrolled<kTurns>([&](int i) {
      if (groups[i] >= 0) p.table.order[atomicAdd(next + groups[i], 1)] = routes.pair(turn + i);
    });
    if ((turn -= kTurns) < 0) break;
    unrolled<kTurns>([&](int i) { groups[i] = p.table.groups[routes.pair(turn + i)]; });
  }
  __syncwarp();
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
  close_table(p, tiles);
}

}  // namespace

Kernel<SortParams> sort_kernel(const SortParams& p, int threads) {
  const int turns = ceil_div(p.pairs, p.pairs_per_turn);
  auto function = turns <= 2 ? sort_many<2> : sort_many<8>;
  if (p.cluster == 1) function = turns <= 1 ? sort_few<1> : turns <= 2 ? sort_few<2> : sort_few<4>;
  return {function, {p.cluster, threads, int(2 * p.groups * sizeof(int)), p.cluster}};
}

}  // namespace tilewright::lora::moe
