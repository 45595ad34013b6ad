// hidden = scale * x A^T for a tile of up to 128 tokens.
//
// The slices' ranks lie side by side, so x is read once for all of them. A cluster takes up to 256
// of those ranks, and each of its blocks a run of K, which it streams through a pipeline of stages
// in shared memory. Each warpgroup multiplies 64 tokens. The blocks then add up their accumulators
// through distributed shared memory, in a fixed order.
//
// Absent tokens and unused ranks are never loaded. What their rows hold reaches only their own
// sums.
#pragma once

#include <array>

#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/lora/cuda/prefill/tile.cuh"

namespace tilewright::lora::prefill {

// The steps along K of a bundle's chains. With no `SumOrder`, each block has one chain.
class KIterator {
 public:
  __device__ KIterator(const Params& p, int bundle)
      : chain_k_(p.sum_order.chains ? p.sum_order.chain_k
                                    : round_up(ceil_div(p.k, p.cluster), SmemTile::kColumns)),
        k_(bundle * chain_k_),
        left_(chain_k_) {}

  __device__ int k() const { return k_; }
  __device__ bool starts_chain() const { return left_ == chain_k_; }

  __device__ void advance(const Params& p) {
    k_ += SmemTile::kColumns, left_ -= SmemTile::kColumns;
    if (left_ == 0)
      k_ += (std::max(p.sum_order.bundles, p.cluster) - 1) * chain_k_, left_ = chain_k_;
  }

 private:
  int chain_k_, k_, left_;
};

// `kRankTiles` counts groups of 64 ranks. `kOrdered` follows the `SumOrder`. A wide block then has
// its SM to itself, which suits small clusters, so it takes two bundles.
template <class T, int kRankTiles, bool kOrdered>
class Shrink {
  static constexpr int kMaxCluster = 8;
  static constexpr int kRanks = 64 * kRankTiles;
  static constexpr int kStageRows = kTokens + kRanks;
  static constexpr bool kTakesTwo = kOrdered && kRankTiles > 1;
  static constexpr int kStages = kRankTiles == (kTakesTwo ? 3 : 2) ? 3 : 4;
  static constexpr int kQuads = 8 * kRankTiles;  // of a thread's accumulators
  static constexpr int kPipelineBytes = kStages * kStageRows * SmemTile::kRowBytes;
  static constexpr int kRowsAtOnce = kThreads / 8;  // a thread copies one vector of a row

 public:
  static constexpr int kBlocksPerSm = kRankTiles <= 2 && !kTakesTwo ? 2 : 1;
  static constexpr int kSharedBytes =
      kPipelineBytes + kTakesTwo * kQuads * kThreads * sizeof(float4) + SmemTile::kAlignment;

  __device__ Shrink(const Params& p, const Tile& tile, const int* tokens)
      : p_(p),
        tile_(tile),
        tokens_(tokens),
        split_(tile.block % p.cluster),
        first_rank_(tile.block / p.cluster * kRanks) {}

  __device__ void run() {
    find_x_rows();
    pdl_wait();
    pdl_launch_dependents();  // only now, so that the expand that follows may read y and B at once
    const Ranks ranks(p_, tile_.adapter);
    find_a_rows(ranks);
    const float scale = scale_of(p_, tile_.adapter);
    if constexpr (kTakesTwo) {
      multiply_two_bundles();
    } else {
      multiply(split_);
    }
    lay_out_acc(0);
    cluster_sync();
    add_and_write(ranks, scale);
    cluster_sync();  // no block may end while another still reads its accumulators
  }

 private:
  struct Place {
    int slice, rank;
  };

  __device__ Place locate(int index) const {
    const int pitch = max(round_up(p_.rank, 8), 8);
    return {(first_rank_ + index) / pitch, (first_rank_ + index) % pitch};
  }

  __device__ void find_x_rows() {
#pragma unroll
    for (int i = 0; i < kTokens / kRowsAtOnce; ++i) {
      const int row = i * kRowsAtOnce + threadIdx.x / 8;
      rows_[i] = row < tile_.count ? p_.x + tokens_[row] * p_.x_strides.row : nullptr;
    }
  }

  __device__ void find_a_rows(const Ranks& ranks) {
#pragma unroll
    for (int i = 0; i < kRanks / kRowsAtOnce; ++i) {
      const Place place = locate(i * kRowsAtOnce + threadIdx.x / 8);
      const bool used = place.slice < p_.slice_count && place.rank < ranks[place.slice];
      rows_[kTokens / kRowsAtOnce + i] =
          used ? a_row(p_, tile_.adapter, ranks, place.slice, place.rank) : nullptr;
    }
  }

  __device__ static SmemTile stage(int step) {
    return smem_base().below(step % kStages * kStageRows);
  }

  // Where x goes through registers, eight lanes read half of each of two rows.
  __device__ static uint32_t x_vector(SmemTile x, int row, int index) {
    return x.vector(row, kOrdered ? index ^ row % 2 * 4 : index);
  }

  // The warpgroup's x for a step's four MMAs. Lanes that read vectors have it as decode's do.
  __device__ static auto x_operands(SmemTile x) {
    if constexpr (kOrdered) {
      std::array<Fragment, 4> fragments;
      unrolled<4>([&](int i) {
        const int half = i / 2, lower = i % 2;
        const Packed<8> vector =
            load_shared(x_vector(x, own_row() + 8 * lower, 4 * half + lane_part()));
        unrolled<4>(
            [&](int j) { fragments[2 * half + j / 2].pairs[j % 2 * 2 + lower] = vector.pairs[j]; });
      });
      return fragments;
    } else {
      x = x.below(warpgroup_index() * 64);
      return std::array{columns_of(x, 0), columns_of(x, 1), columns_of(x, 2), columns_of(x, 3)};
    }
  }

  __device__ void load(int step, KIterator& at) const {
    if (at.k() < p_.k) {
      const int k = at.k() + threadIdx.x % 8 * 8;
      at.advance(p_);
      const bool inside = k < p_.k;
      const uint32_t x = x_vector(stage(step), threadIdx.x / 8, threadIdx.x % 8),
                     a = stage(step).vector(threadIdx.x / 8, threadIdx.x % 8);
#pragma unroll
      for (int i = 0; i < kStageRows / kRowsAtOnce; ++i) {
        if (!rows_[i]) continue;
        const uint32_t target = i < kTokens / kRowsAtOnce ? x : a;
        cp_async(target + i * kRowsAtOnce * SmemTile::kRowBytes, rows_[i] + (inside ? k : 0),
                 inside ? 16 : 0);
      }
    }
    cp_async_commit();
  }

  // The first one's sums wait behind the stages.
  __device__ void multiply_two_bundles() {
#pragma unroll 1
    for (int second = 0;; ++second) {
      multiply(2 * split_ + second);
      if (second) break;
      lay_out_acc(kPipelineBytes);
      unrolled<kRankTiles>([&](int i) { acc_[i] = {}; });
    }
    unrolled<kQuads>([&](int quad) {
      const Packed<8> first = load_shared(shared_quad(quad) + kPipelineBytes);
      unrolled<4>(
          [&](int i) { acc_[quad / 8][quad % 8 * 4 + i] += __uint_as_float(first.pairs[i]); });
    });
  }

  __device__ void multiply(int bundle) {
    KIterator at(p_, bundle), ahead = at;
    Accumulator<64> chain[kRankTiles] = {};
    auto& acc = kOrdered ? chain : acc_;
#pragma unroll 1
    for (int step = 0; step < kStages - 1; ++step) load(step, ahead);
#pragma unroll 1
    for (int step = 0; at.k() < p_.k; ++step) {
      cp_async_wait<kStages - 2>();
      const SmemTile a = stage(step).below(kTokens);
      if constexpr (kOrdered) arrange_as_in_decode<64>(a, kRanks);
      fence_async_proxy();
      __syncthreads();
      const auto x = x_operands(stage(step));
      warpgroup_arrive();
#pragma unroll
      for (int k = 0; k < 4; ++k) {
#pragma unroll
        for (int i = 0; i < kRankTiles; ++i)
          wgmma<T>(acc[i], x[k], columns_of(a.below(64 * i), k), k > 0 || !at.starts_chain());
      }
      warpgroup_commit_batch();
      load(step + kStages - 1, ahead);
      at.advance(p_);
      warpgroup_wait();
#pragma unroll
      for (Accumulator<64>& sum : acc) sum.fence_operand();
      if (kOrdered && (at.starts_chain() || at.k() >= p_.k))
        unrolled<kRankTiles>([&](int i) { acc_[i] += chain[i]; });
    }
    __syncthreads();
  }

  // The stages are free by now, and hold the accumulators: each quad of all the threads, side by
  // side.
  __device__ static uint32_t shared_quad(int quad) {
    return smem_base().address + (quad * kThreads + threadIdx.x) * sizeof(float4);
  }

  __device__ void lay_out_acc(int offset) const {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const float* sum = acc_[quad / 8].values + quad % 8 * 4;
      store_shared(shared_quad(quad) + offset, {__float_as_uint(sum[0]), __float_as_uint(sum[1]),
                                                __float_as_uint(sum[2]), __float_as_uint(sum[3])});
    }
  }

  // Each block takes a run of the quads. It reads eight parts at once, which are those of one quad
  // or of several, and adds each quad's as a balanced tree.
  __device__ void add_and_write(const Ranks& ranks, float scale) const {
    if (own_row() >= tile_.count) return;
    const int bits = 31 - __clz(p_.cluster);
#pragma unroll 1
    for (int round = split_ * kRankTiles; round < (split_ + 1) * kRankTiles; ++round) {
      const auto quad = [&](int part) { return (kMaxCluster * round + part) >> bits; };
      if (locate(8 * quad(0)).slice >= p_.slice_count) break;
      float4 parts[kMaxCluster];
#pragma unroll
      for (int i = 0; i < kMaxCluster; ++i)
        parts[i] = ld_dsmem(i & (p_.cluster - 1), shared_quad(quad(i)));
#pragma unroll
      for (int gap = 1; gap < kMaxCluster; gap *= 2) {
#pragma unroll
        for (int i = 0; i < kMaxCluster; i += 2 * gap) {
          if (gap < p_.cluster) parts[i] = parts[i] + parts[i + gap];
        }
      }
#pragma unroll
      for (int i = 0; i < kMaxCluster; ++i) {
        if ((i & (p_.cluster - 1)) == 0) write_quad(locate(8 * quad(i)), parts[i], ranks, scale);
      }
    }
  }

  // The upper of the lane's two.
  __device__ static int own_row() { return warp_index() * 16 + lane_row(); }

  __device__ void write_quad(Place place, float4 sum, const Ranks& ranks, float scale) const {
    if (place.slice >= p_.slice_count) return;
    const int rank = place.rank + 2 * lane_part(), left = ranks[place.slice] - rank;
    const auto write = [&](int row, float low, float high) {
      const float2 scaled = {left > 0 ? low * scale : 0.0f, left > 1 ? high * scale : 0.0f};
      if (row < tile_.count) write_pair(tokens_[row], place.slice, rank, scaled);
    };
    write(own_row(), sum.x, sum.y);
    write(own_row() + 8, sum.z, sum.w);
  }

  __device__ void write_pair(int token, int slice, int rank, float2 values) const {
    if (p_.hidden_in_vectors) {
      auto* target =
          static_cast<Intermediate<T>*>(p_.hidden) + hidden_offset(p_, token, slice, rank);
      if constexpr (kExpandsInTf32<T>) {
        if (rank < p_.rank) *reinterpret_cast<float2*>(target) = values;  // the expand rounds them
      } else {
        if (rank < p_.rank) *reinterpret_cast<uint32_t*>(target) = pack<T>(values.x, values.y);
      }
      return;
    }
    if (rank < p_.rank) write_hidden<T>(p_, token, slice, rank, values.x);
    if (rank + 1 < p_.rank) write_hidden<T>(p_, token, slice, rank + 1, values.y);
  }

  const Params& p_;
  const Tile& tile_;
  const int* const tokens_;
  const int split_, first_rank_;
  const uint16_t* rows_[kStageRows / kRowsAtOnce];  // of x, then of A; null if not to be loaded
  Accumulator<64> acc_[kRankTiles] = {};
};

template <class S>
__global__ void __launch_bounds__(kThreads, S::kBlocksPerSm)
    shrink_kernel(const __grid_constant__ Params p) {
  const Plan plan(p);
  const int tiles = plan.count_tiles(kLargeTile);
  Tile tile = plan.tile(kLargeTile, blockIdx.x, p.blocks_per_tile);
  if (blockIdx.x >= tiles * p.blocks_per_tile)
    return pdl_launch_dependents(), outlast_predecessor();
  __shared__ int tokens[kTokens];
  tile.share_tokens(p, tokens);
  S(p, tile, tokens).run();
}

template <class T, int kRankTiles, bool kOrdered>
Kernel<Params> configure_shrink(Params& p, int64_t tiles) {
  using S = Shrink<T, kRankTiles, kOrdered>;
  p.blocks_per_tile =
      p.cluster * std::max(ceil_div(p.slice_count * round_up(p.rank, 8), 64 * kRankTiles), 1);
  return {shrink_kernel<S>, {tiles * p.blocks_per_tile, kThreads, S::kSharedBytes, p.cluster}};
}

template <class T>
Kernel<Params> select_shrink(Params& p, int64_t tiles) {
  const int ranks = p.slice_count * round_up(p.rank, 8);
  if (p.sum_order.chains) {
    if (p.narrow) return configure_shrink<T, 1, true>(p, tiles);
    return ranks % 192 ? configure_shrink<T, 2, true>(p, tiles)
                       : configure_shrink<T, 3, true>(p, tiles);
  }
  if (ranks <= 64 || p.narrow) return configure_shrink<T, 1, false>(p, tiles);
  if (ranks <= 128) return configure_shrink<T, 2, false>(p, tiles);
  if (ranks <= 192 || ranks % 192 == 0) return configure_shrink<T, 3, false>(p, tiles);
  return configure_shrink<T, 4, false>(p, tiles);
}

}  // namespace tilewright::lora::prefill
