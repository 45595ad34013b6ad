// One head of an M tile of 64 tokens in a consumer's registers, on its way to codes.
#pragma once

#include "csrc/indexer/cuda/prolog/angles.cuh"

namespace tilewright::indexer {

// Brings the queries' matrix (0) or the keys' (1): half of its K, with the other half below.
__device__ __forceinline__ void load_hadamard(SmemTile target, const CUtensorMap& map, int matrix,
                                              Mbarrier& full) {
  full.arrive_and_expect_tx(2 * kHeadDim * SmemTile::kRowBytes);
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    const int first_row = matrix * kHeadDim + quarter % 2 * 64;
    const Coord4 coord = {first_row / 2, 0, 0, quarter / 2 * SmemTile::kColumns};
    tma_load(target.below(quarter * 64), map, coord, full);
  }
}

// Lanes 2i and 2i + 1 share two rows. What one thread can work out for a row, each does for one.
template <class T>
__device__ __forceinline__ T of_row(int half, T own) {
  return __shfl_sync(kAllLanes, own, half, 2);
}

// Lane t of each four gives its word s to lane s, as that one's word t.
__device__ __forceinline__ void transpose_words(uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; ++bit) {
    const bool is_high = lane_part() & bit;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & bit) continue;
      const uint32_t got = __shfl_xor_sync(kAllLanes, is_high ? words[low] : words[low + bit], bit);
      words[low] = is_high ? got : words[low];
      words[low + bit] = is_high ? words[low + bit] : got;
    }
  }
}

// A thread has two rows, and `half` says which.
template <class T>
class Head {
 public:
  static constexpr int kBlocks = kHeadDim / 16, kQuads = kHeadDim / 8;

  Accumulator<kHeadDim> values;

  // Columns 8 * quad + 2t and the next, in lane t of a row's four.
  __device__ float* pair(int half, int quad) { return &values[4 * quad + 2 * half]; }

  // Those columns, to bf16.
  template <int kFirst, int kEnd>
  __device__ void round() {
    unrolled<(kEnd - kFirst) / 4>([&](int i) { round_to_bf16(&values[kFirst / 2 + 2 * i]); });
  }

  template <bool kNeox>
  __device__ void rotate(const Angles<T, kNeox>& angles) {
    constexpr int kGap = kRope / 16;
    Accumulator<kHeadDim> old = values;
    unrolled<kRope / 4>([&](int i) {
      const int half = i % 2, quad = i / 2;
      const float *own = &old[4 * quad + 2 * half], *other = &old[4 * (quad ^ kGap) + 2 * half];
      const float2 across = quad < kGap ? float2{-other[0], -other[1]} : float2{other[0], other[1]};
      const float2 partners = kNeox ? across : float2{-own[1], own[0]};
      const float2 cos = angles.of(false, half, quad), sin = angles.of(true, half, quad);
      pair(half, quad)[0] = turn(own[0], partners.x, cos.x, sin.x);
      pair(half, quad)[1] = turn(own[1], partners.y, cos.y, sin.y);
    });
  }

  // The order of `map_hadamard` leaves each thread whole vectors of codes.
  __device__ void begin_mix(Accumulator<kHeadDim>& mixed, SmemTile matrix) {
    unrolled<kBlocks>([&](int b) { blocks_[b] = rounded<bf16>(values, b); });
    fence_operands();
    warpgroup_arrive();
    unrolled<kBlocks>([&](int b) {
      wgmma<bf16>(mixed, blocks_[b], columns_of(matrix.below(b / 4 * kHeadDim), b % 4), b > 0);
    });
    warpgroup_commit_batch();
  }

  __device__ void end_mix(Accumulator<kHeadDim>& mixed) {
    warpgroup_wait();
    fence_operands();
    mixed.fence_operand();
    values = mixed;
  }

  // That of this lane's own row. One that is not `wanted` may hold anything, and must not send the
  // division down its slow path.
  __device__ Quantiser<T> quantiser(const FinishParams& p, bool wanted) {
    if constexpr (kIsInt8<T>) round<0, kHeadDim>();
    const bool is_lower = lane_part() % 2;
    const float upper = peak(0), lower = peak(1);
    float own = is_lower ? lower : upper;
    own = larger(own, __shfl_xor_sync(kAllLanes, is_lower ? upper : lower, 1));
    own = larger(own, __shfl_xor_sync(kAllLanes, own, 2));
    return Quantiser<T>(p, wanted ? own : 1);
  }

  // Calls `store(column, codes)` for each of this lane's vectors of a row. For a whole warp.
  template <class Store>
  __device__ void for_vectors(int half, float gain, bool is_mixed, Store store) {
    unrolled<kBlocks / 4>([&](int vector) {
      Packed<8> codes;
      unrolled<4>([&](int i) {
        const int quad = 8 * vector + 2 * i;
        codes.pairs[i] = Quantiser<T>::codes(pair(half, quad), pair(half, quad + 1), gain);
      });
      if (!is_mixed) gather(codes.pairs);
      store(16 * (4 * vector + lane_part()), codes);
    });
  }

 private:
  // Puts the codes where mixing would.
  __device__ static void gather(uint32_t (&words)[4]) {
    transpose_words(words);
    const uint32_t old[] = {words[0], words[1], words[2], words[3]};
    unrolled<4>([&](int i) {
      words[i] = __byte_perm(old[i % 2 * 2], old[i % 2 * 2 + 1], i < 2 ? 0x5410 : 0x7632);
    });
  }

  // Of this lane's columns.
  __device__ float peak(int half) {
    float even = 0, odd = 0;
    unrolled<kQuads>([&](int quad) {
      even = larger(even, pair(half, quad)[0]), odd = larger(odd, pair(half, quad)[1]);
    });
    return larger(even, odd);
  }

  __device__ void fence_operands() {
    unrolled<kBlocks>([&](int b) {
      uint32_t* v = blocks_[b].pairs;
      asm volatile("" : "+r"(v[0]), "+r"(v[1]), "+r"(v[2]), "+r"(v[3])::"memory");
    });
  }

  Fragment blocks_[kBlocks];  // while it is mixed
};

}  // namespace tilewright::indexer
