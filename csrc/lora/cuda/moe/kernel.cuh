// LoRA on experts: one kernel, and no scratch memory.
//
// A block, or with few tiles a cluster, takes one tile through both products (products.cuh), for
// one slice or two. At any batch size the time is that of the bytes, so each warp streams its own
// operands (stream.cuh), and the warps meet only to add up the intermediate (sums.cuh).
#pragma once

#include "csrc/lora/cuda/moe/products.cuh"

namespace tilewright::lora::moe {

// The whole block waits for a sort that is changing the table. That is running, so it will end.
__device__ __forceinline__ void wait_for_sort(const Header* header) {
  for (int tiles = threadIdx.x ? 0 : Header::kChanging; tiles == Header::kChanging;)
    asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(tiles) : "l"(header) : "memory");
  __syncthreads();
}

// Asks the L2 for the part of A that will first fill the rings. More would only delay x.
template <class C>
__device__ void prefetch_a(const Matrices& matrices, int s) {
  constexpr int kLine = 64;
  const Turns<C> turns(cluster_of<C>(matrices.p));
  const uint16_t* a = matrices.a(s);
  const int rank = matrices.read_rank(s), end = min(matrices.p.k, C::kSlots * turns.stride());
#pragma unroll 1
  for (int row = turns.warp * 4 + lane_index() / 8; row < rank; row += turns.warps * 4) {
#pragma unroll 1
    for (int k = lane_index() % 8 * kLine; k < end; k += 8 * kLine)
      prefetch_line(a + row * int64_t{matrices.slice(s).a.row} + k);
  }
}

__device__ __forceinline__ Place place_at(const Params& p, int index, int tiles) {
  const int4 record = __ldcg(p.table.tiles + index);
  return {record.x, record.y, record.z, index, tiles};
}

// The next `C::kPairs` pairs of a tile.
template <class C>
__device__ void serve(const Params& p, Shared<C>& shared, Adder<C>& adder, int slice, Place place) {
  uint32_t pairs[C::kPairOctets];
  unrolled<C::kPairOctets>([&](int octet) {
    const int row = 8 * octet + lane_row();
    pairs[octet] = row < place.count ? __ldcg(p.table.order + place.start + row) : p.pairs;
  });
  const bool may_be_lone = C::kPairs == 16 && place.count < C::kPairs;
  const int previous = may_be_lone && place.index ? __ldcg(&p.table.tiles[place.index - 1].x) : -1;
  const Matrices matrices(p, slice, place.group);
  if (place.index < p.resident_tiles)
    unrolled<C::kSlices>([&](int s) { prefetch_a<C>(matrices, s); });
  Tile<C> tile(matrices, pairs, place.count);
  Stream<C> stream(tile, shared, may_be_lone && previous != place.group);
  adder.get_ready();
  pdl_wait();

  if (!tile.read_ranks()) return;
  Products<C> products(tile, stream);
  products.shrink(adder);
  products.expand();
}

template <class C>
__global__ void __launch_bounds__(kWarps* kWarpSize, C::kBlocksPerSm)
    apply_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) char memory[];
  Shared<C>& shared = *reinterpret_cast<Shared<C>*>(memory);
  pdl_launch_dependents();
  const uint32_t item = blockIdx.x >> (__ffs(cluster_of<C>(p)) - 1);
  const uint32_t items_of_a_tile = uint32_t(p.slice_count) / C::kSlices;
  const int slice = item % items_of_a_tile * C::kSlices;

  wait_for_sort(p.table.header);
  // The record does not wait for the header.
  Place place = place_at(p, item / items_of_a_tile, __ldcg(&p.table.header->tiles));
  if (place.index >= place.tiles) return outlast_predecessor();

  // More than one turn only if the table was sorted for another call.
  Adder<C> adder(p, shared);
  while (true) {
    if (lane_index() == 0) shared.places[warp_index()] = place;
    serve<C>(p, shared, adder, slice, place);
    place = shared.places[warp_index()];
    place.start += C::kPairs, place.count -= C::kPairs;
    if (place.count <= 0) {
      if (p.launched_tiles >= place.tiles - place.index) return;
      place = place_at(p, place.index + p.launched_tiles, place.tiles);
    }
    __syncwarp();
    adder.release();
  }
}

template <class C>
Kernel<Params> configure(Params& p) {
  p.cluster = cluster_of<C>(p), p.k_splits = std::min(p.k_splits, p.cluster);
  const int blocks_of_a_tile = p.slice_count / C::kSlices * p.cluster;
  const int64_t blocks = int64_t{p.launched_tiles} * blocks_of_a_tile;
  const Kernel<Params> kernel(
      apply_kernel<C>, {blocks, kWarps * kWarpSize, Shared<C>::bytes(p.k_splits), p.k_splits});
  p.resident_tiles = kernel.resident_clusters() * p.k_splits / blocks_of_a_tile;
  return kernel;
}

template <class T, int kRanks>
Kernel<Params> select_pairs(Params& p, int tile_pairs) {
  if (tile_pairs <= 16) return configure<Config<T, 16, kRanks>>(p);
  if constexpr (kRanks == 16) {
    if (p.block_slices == 2 && tile_pairs <= 32) return configure<Config<T, 32, kRanks, 2>>(p);
    if (p.block_slices == 2) return configure<Config<T, 64, kRanks, 2>>(p);
  }
  // The intermediate of 64 pairs and 64 ranks would not fit the registers in tf32.
  constexpr int kLargest = kExpandsInTf32<T> && kRanks == 64 ? 32 : 64;
  if (tile_pairs <= 32) return configure<Config<T, 32, kRanks>>(p);
  return configure<Config<T, kLargest, kRanks>>(p);
}

template <class T>
Kernel<Params> select(Params& p, int tile_pairs) {
  if (p.rank <= 16) return select_pairs<T, 16>(p, tile_pairs);
  if (p.rank <= 32) return select_pairs<T, 32>(p, tile_pairs);
  if (p.rank <= 64) return select_pairs<T, 64>(p, tile_pairs);
  return configure<Config<T, 16, 128>>(p);
}

}  // namespace tilewright::lora::moe
