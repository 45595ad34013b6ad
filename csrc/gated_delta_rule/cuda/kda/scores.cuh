// The decayed products of keys with later keys and queries, in blocks of 16 tokens.
//
// The decay from token j to token i lies inside the sum over the channels. To make that an MMA, it
// is split at a pivot between the two. Each factor is then a product of decays, and so at most 1:
// nothing overflows, and no sum of gates is subtracted from another.
//
// A warp has one block. Its lane 4g + t has tokens 2g and 2g + 1, and a quarter of the channels.
#pragma once

#include "csrc/common/cuda/ptx/mma.cuh"

namespace tilewright::gated_delta_rule::kda {

// Four channels of the lane's two tokens, which is one step of an MMA.
struct Rows {
  float values[2][4];

  Rows() = default;

  // From half of a vector of each token.
  __device__ Rows(const Packed<8> (&vectors)[2], int half) {
    unrolled<4>([&](int i) {
      const float2 pair = unpack<bf16>(vectors[i / 2].pairs[2 * half + i % 2]);
      values[i / 2][i % 2 * 2] = pair.x, values[i / 2][i % 2 * 2 + 1] = pair.y;
    });
  }

  __device__ void round_into(Packed<8> (&vectors)[2], int half) const {
    unrolled<4>([&](int i) {
      const float* pair = values[i / 2] + i % 2 * 2;
      vectors[i / 2].pairs[2 * half + i % 2] = pack<bf16>(pair[0], pair[1]);
    });
  }

  __device__ void scale_channel(int c, float factor) {
    values[0][c] *= factor, values[1][c] *= factor;
  }
};

// Eight channels of the lane's two tokens, rounded.
using Vectors = Packed<8>[2];

__device__ __forceinline__ uint32_t multiply_add(uint32_t x, uint32_t factor, uint32_t addend) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(factor), "r"(addend));
  return x;
}

// The decays of two channels over some blocks, each as a sum of two bf16 values. They multiply a
// rounded pair with one more rounding, in two instructions.
struct Span {
  uint32_t high, low;

  __device__ static Span of(float2 decays) {
    const uint32_t high = pack<bf16>(decays.x, decays.y);
    return {high, pack<bf16>(decays.x - unpack<bf16>(high).x, decays.y - unpack<bf16>(high).y)};
  }
  __device__ uint32_t times(uint32_t pair) const {
    return multiply_add(pair, high, multiply_add(pair, low, 0));
  }
};

// The products of the lane's two tokens, as the earlier, with tokens 4t to 4t + 3 of some block.
struct Products {
  float sums[2][4] = {};

  __device__ void add(const Vectors& earlier, const Vectors& later, int half) {
    unrolled<2>([&](int token) {
      mma<bf16>(sums[token], earlier[0].pairs + 2 * half, earlier[1].pairs + 2 * half,
                later[token].pairs + 2 * half);
    });
  }

  __device__ float& at(int row, int column) { return sums[column % 2][2 * row + column / 2]; }
};

struct Scores {
  Products keys, queries;
};

// A block's rows, decayed between each token and a pivot.
struct Decayed {
  Vectors queries, later_keys;  // from a pivot before them
  Vectors earlier_keys;         // to a pivot after them
};

// The scores within a block. At level l, pivots lie between groups of 2^l lanes' rows, and each
// pair of tokens lies across a pivot at one level. Other pairs get rubbish there, which is dropped.
class DiagonalScores {
 public:
  float key_lengths[2] = {}, query_lengths[2] = {};  // squared, and ready after `finish`

  // Takes half of the channels of `rows`, with q and k as they are. It leaves them decayed from the
  // block's start and to its end, and `totals` with the whole block's decays.
  __device__ void add(Decayed& rows, int half, const float (&decays)[2][4], float* totals,
                      uint32_t lane) {
    Rows q(rows.queries, half), later(rows.later_keys, half), earlier = later;
    unrolled<4>([&](int c) {
      unrolled<2>([&](int token) {
        const float query = q.values[token][c], key = later.values[token][c];
        key_lengths[token] = fmaf(key, key, key_lengths[token]);
        query_lengths[token] = fmaf(query, query, query_lengths[token]);
        own_[token] = fmaf(key, query, own_[token]);
      });
      const float first = earlier.values[0][c] *= decays[1][c];
      next_key_ = fmaf(first, later.values[1][c], next_key_);
      next_query_ = fmaf(first, q.values[1][c], next_query_);
      totals[c] = decays[0][c] * decays[1][c];
      q.values[0][c] *= decays[0][c], later.values[0][c] *= decays[0][c];
      q.values[1][c] *= totals[c], later.values[1][c] *= totals[c];
    });
    const auto round = [&] {
      q.round_into(rows.queries, half), later.round_into(rows.later_keys, half);
      earlier.round_into(rows.earlier_keys, half);
    };
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      round();
      levels_[level].keys.add(rows.earlier_keys, rows.later_keys, half);
      levels_[level].queries.add(rows.earlier_keys, rows.queries, half);
      const bool is_later = lane & 4 << level;
      unrolled<4>([&](int c) {
        const float other = __shfl_xor_sync(kAllLanes, totals[c], 4 << level);
        totals[c] *= other;
        if (is_later) q.scale_channel(c, other), later.scale_channel(c, other);
        if (!is_later) earlier.scale_channel(c, other);
      });
    }
    round();
  }

  // With zeros below the diagonal, and for the keys also on it.
  __device__ Scores finish(uint32_t lane) {
    unrolled<2>([&](int i) { total(key_lengths[i]), total(query_lengths[i]), total(own_[i]); });
    total(next_key_), total(next_query_);
    Scores scores;
    const int own = lane / 4;
    unrolled<8>([&](int i) {
      const int row = i / 4, column = i % 4, partner = lane % 4 * 2 + column / 2;
      const int apart = partner < own ? -1 : partner ^ own;
      float key = 0.0f, query = 0.0f;
      if (row == column % 2) query = apart == 0 ? own_[row] : 0.0f;
      if (row < column % 2 && apart == 0) key = next_key_, query = next_query_;
      unrolled<kLevels>([&](int level) {
        const float keys = levels_[level].keys.at(row, column),
                    queries = levels_[level].queries.at(row, column);
        key = apart >> level == 1 ? keys : key, query = apart >> level == 1 ? queries : query;
      });
      scores.keys.at(row, column) = key, scores.queries.at(row, column) = query;
    });
    return scores;
  }

 private:
  static constexpr int kLevels = 3;

  __device__ static void total(float& sum) {
    sum += __shfl_xor_sync(kAllLanes, sum, 1);
    sum += __shfl_xor_sync(kAllLanes, sum, 2);
  }

  // Among the lane's own tokens: each key with its query, and the first key with the second token.
  float own_[2] = {}, next_key_ = 0.0f, next_query_ = 0.0f;
  Scores levels_[kLevels];
};

}  // namespace tilewright::gated_delta_rule::kda
