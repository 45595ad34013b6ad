// One head of an M tile of 64 tokens in a consumer's registers, on its way to int8 codes.
#pragma once

#include "csrc/common/cuda/ptx/ld_st.cuh"
#include "csrc/indexer/cuda/prolog/pairs.cuh"
#include "csrc/indexer/cuda/prolog/roles.cuh"

namespace tilewright::indexer {

// The cosines or the sines of an M tile.
struct Angles {
  Fragment blocks[kRope / 16];

  __device__ void load(SmemTile m_tile) {
    const int row = warp_index() % kConsumerWarps * 16 + lane_index() % 16;
#pragma unroll
    for (int b = 0; b < kRope / 16; ++b) {
      blocks[b] = ldmatrix(m_tile.vector(row, 2 * b + lane_index() / 16));
    }
  }

  // One of this thread's rows, from global memory.
  __device__ void load(int half, const uint16_t* row) {
#pragma unroll
    for (int quad = 0; quad < kRope / 8; ++quad) {
      blocks[quad / 2].pairs[quad % 2 * 2 + half] =
          reinterpret_cast<const uint32_t*>(row)[4 * quad + lane_part()];
    }
  }
};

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
class Head {
 public:
  static constexpr int kBlocks = kHeadDim / 16;

  // Columns 8 * quad + 2t and the next, in lane t of a row's four.
  __device__ uint32_t& pair(int half, int quad) {
    return blocks_[quad / 2].pairs[quad % 2 * 2 + half];
  }

  __device__ void scale(int block, const Accumulator<128, int>& acc, const float (&token_scales)[2],
                        const float2 (&column_scales)[2]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int* two = acc.pair(block, i);
      const float token = token_scales[i % 2];
      const float2 column = column_scales[i / 2];
      blocks_[block].pairs[i] = pack<bf16>(two[0] * token * column.x, two[1] * token * column.y);
    }
  }

  template <bool kNeox>
  __device__ void rotate(const Angles& cos, const Angles& sin) {
    constexpr int kGap = kRope / 32;
    const Head old = *this;
#pragma unroll
    for (int b = 0; b < 2 * kGap; ++b) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t pair = old.blocks_[b].pairs[i];
        const float2 partners = kNeox ? partners_across(old.blocks_[b ^ kGap].pairs[i], b < kGap)
                                      : partners_within(pair);
        blocks_[b].pairs[i] = turn(pair, partners, cos.blocks[b].pairs[i], sin.blocks[b].pairs[i]);
      }
    }
  }

  // The order of `map_hadamard` leaves each thread whole vectors of codes.
  __device__ void begin_mix(Accumulator<kHeadDim>& mixed, SmemTile matrix) {
    fence_operand();
    warpgroup_arrive();
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      wgmma<bf16>(mixed, blocks_[b], columns_of(matrix.below(b / 4 * kHeadDim), b % 4), b > 0);
    }
    warpgroup_commit_batch();
  }

  __device__ void end_mix(Accumulator<kHeadDim>& mixed) {
    warpgroup_wait();
    mixed.fence_operand();
    fence_operand();
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        blocks_[b].pairs[i] = pack<bf16>(mixed.pair(b, i)[0], mixed.pair(b, i)[1]);
      }
    }
  }

  // Puts the columns where mixing would.
  __device__ void gather_vectors() {
    const Head old = *this;
#pragma unroll
    for (int group = 0; group < kBlocks; ++group) {
      const int first = group / 4 * 4, half = group % 2, side = group / 2 % 2;
      uint32_t words[4];
#pragma unroll
      for (int b = 0; b < 4; ++b) words[b] = old.blocks_[first + b].pairs[half + 2 * side];
      transpose_words(words);
#pragma unroll
      for (int t = 0; t < 4; ++t) {
        blocks_[first + 2 * side + t / 2].pairs[half + t % 2 * 2] = words[t];
      }
    }
  }

  // That of this lane's own row. One that is not `wanted` may hold anything, and must not send the
  // division down its slow path.
  __device__ Quantiser quantiser(bool wanted) const {
    const uint32_t upper = peak(0), lower = peak(1);
    return Quantiser(!wanted ? __float_as_uint(1) : lane_part() % 2 ? lower : upper);
  }

  __device__ void store_codes(int half, float gain, int8_t* row, bool wanted) const {
#pragma unroll
    for (int first = 0; first < kBlocks; first += 4) {
      Packed<8> vector;
#pragma unroll
      for (int b = 0; b < 4; ++b) vector.pairs[b] = codes(half, first + b, gain);
      store_vector(row + 16 * (first + lane_part()), vector, wanted);
    }
  }

  // The same at any stride and alignment.
  __device__ void scatter_codes(int half, float gain, int8_t* row, int64_t stride) const {
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      const uint32_t four = codes(half, b, gain);
      const int column = b / 4 * 64 + 16 * lane_part() + b % 4 * 4;
#pragma unroll 1
      for (int i = 0; i < 4; ++i) row[(column + i) * stride] = four >> 8 * i;
    }
  }

  // Keeps the compiler from moving work across this point.
  __device__ void fence_operand() {
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      uint32_t* v = blocks_[b].pairs;
      asm volatile("" : "+r"(v[0]), "+r"(v[1]), "+r"(v[2]), "+r"(v[3])::"memory");
    }
  }

 private:
  __device__ uint32_t peak(int half) const {
    uint32_t peaks = 0;
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      peaks = larger(peaks, larger(blocks_[b].pairs[half], blocks_[b].pairs[half + 2]));
    }
    peaks = larger(peaks, __shfl_xor_sync(kAllLanes, peaks, 1));
    return peak_of(larger(peaks, __shfl_xor_sync(kAllLanes, peaks, 2)));
  }

  __device__ uint32_t codes(int half, int block, float gain) const {
    return codes_of(blocks_[block].pairs[half], blocks_[block].pairs[half + 2], gain);
  }

  Fragment blocks_[kBlocks];
};

}  // namespace tilewright::indexer
