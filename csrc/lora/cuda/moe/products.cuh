// A warp's part in a tile: it shrinks its steps of K, adds up with the other warps, and expands its
// steps of the columns.
//
// The order of a pair's sums depends only on K, the instance's ranks and how many blocks split K.
#pragma once

#include "csrc/lora/cuda/moe/stream.cuh"
#include "csrc/lora/cuda/moe/sums.cuh"

namespace tilewright::lora::moe {

template <class C>
class Products {
  using T = typename C::T;
  using Quad = IntermediateQuad<T>;
  using Hidden = Quad[C::kQuads];                // an octet's intermediate
  static constexpr int kVector = C::kGroup / 4;  // a lane's part of a group of ranks
  static constexpr int kVectors = C::kRanks / C::kGroup * 4;
  using Weights = Packed<kVector>[kVectors];  // a span of B

 public:
  __device__ Products(const Tile<C>& tile, Stream<C>& stream) : tile_(tile), stream_(stream) {}

  // Leaves the rounded intermediate in `hidden_`.
  __device__ void shrink(Adder<C>& adder) {
    const Params& p = tile_.p;
    stream_.start();
    const float scale =
        p.scales.data ? __ldcg(p.scales.data + tile_.adapter * p.scales.strides[0]) : p.scale;
    float weights[ceil_div(C::kPairOctets, 4)];
    unrolled<ceil_div(C::kPairOctets, 4)>([&](int i) { weights[i] = read_weight(4 * i); });

    Sums<C> sums[C::kSlices];
#pragma unroll 1
    for (int k = tile_.k_turns.first(); k < p.k; k += tile_.k_turns.stride()) {
      stream_.wait();
      shrink_step(sums);
      stream_.refill();
    }
    unrolled<C::kSlices>([&](int s) {
      if (s) adder.get_ready();
      adder.add(tile_, sums[s]);
      if (C::kSlices > 1 && !tile_.ranks[s]) sums[s] = Sums<C>();  // x may have had a NaN
      unrolled<C::kPairOctets * C::kQuads>([&](int i) {
        const int octet = i / C::kQuads, q = i % C::kQuads;
        const float4 sum = sums[s].quad(octet, q);
        const float weight = __shfl_sync(kAllLanes, weights[octet / 4], octet % 4, 4);
        const float f =
            tile_.ranks[s] ? scale * weight : 0.0f;  // alpha over a rank of 0 is infinite
        hidden_[s][octet][q] = to_intermediate<T>({sum.x * f, sum.y * f, sum.z * f, sum.w * f});
      });
    });
  }

  __device__ void expand() {
    unrolled<C::kSlices>([&](int s) {
#pragma unroll 1
      for (int column = tile_.column_turns.first(); column < tile_.columns[s];
           column += tile_.column_turns.stride()) {
        stream_.wait();
        expand_step(s, column);
        stream_.template refill<false>();
      }
    });
  }

 private:
  // The four lanes that have the same pairs take one octet each.
  __device__ float read_weight(int first_octet) const {
    const Params& p = tile_.p;
    uint32_t pair = tile_.pair(first_octet);
#pragma unroll
    for (int part = 1; part < std::min(C::kPairOctets + 0, 4); ++part)
      pair = lane_part() == part ? tile_.pair(first_octet + part) : pair;
    return p.topk_weights.data && pair < p.pairs ? __ldcg(tile_.row(p.topk_weights, pair)) : 1.0f;
  }

  __device__ void shrink_step(Sums<C> (&sums)[C::kSlices]) const {
    Packed<8> a[C::kSpans][C::kWeightOctets];
    unrolled<C::kSpans>([&](int span) {
      unrolled<C::kWeightOctets>([&](int i) { a[span][i] = stream_.a(span, i); });
    });
#pragma unroll
    for (int octet = 0; octet < C::kPairOctets; octet += 2) {
      if (!tile_.has_octet(octet)) break;
      unrolled<2 * C::kSpans>([&](int half) {
        const int span = half / 2, pair = half % 2 * 2;
        const Packed<8> upper = stream_.rows(span, octet), lower = stream_.rows(span, octet + 1);
        unrolled<C::kWeightOctets>([&](int i) {
          mma<T>(sums[i / C::kRankOctets].acc[octet / 2][i % C::kRankOctets], upper.pairs + pair,
                 lower.pairs + pair, a[span][i].pairs + pair);
        });
      });
    }
  }

  __device__ void expand_step(int s, int column) const {
    Weights b[C::kSpans];
    unrolled<C::kSpans>([&](int span) {
      unrolled<kVectors>([&](int i) { b[span][i] = stream_.b(span, i / 4, i % 4); });
    });
    if (const int rank = tile_.ranks[s]; rank % 8)
      unrolled<C::kSpans>([&](int span) { keep_true_ranks(b[span], rank); });
#pragma unroll
    for (int octet = 0; octet < C::kPairOctets; octet += 2) {
      if (!tile_.has_octet(octet)) break;
      Packed<8> upper[C::kSpans], lower[C::kSpans];
      unrolled<C::kSpans>([&](int span) {
        upper[span] = stream_.rows(span, octet), lower[span] = stream_.rows(span, octet + 1);
        add_update(upper[span], lower[span], hidden_[s] + octet, b[span]);
      });
      stream_.store(s, octet, column, upper), stream_.store(s, octet + 1, column, lower);
    }
  }

  __device__ static void keep_true_ranks(Weights& b, int rank) {
    const int own = unhoisted(rank) - lane_part() * kVector;
    unrolled<kVectors>([&](int i) { keep_first(b[i], own - i / 4 * C::kGroup); });
  }

  // To a span of two octets.
  __device__ static void add_update(Packed<8>& y, Packed<8>& next_y, const Hidden* hidden,
                                    const Weights& b) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float2 first = unpack<T>(y.pairs[j]), second = unpack<T>(next_y.pairs[j]);
      float acc[4] = {first.x, first.y, second.x, second.y};
#pragma unroll
      for (int q = 0; q < C::kQuads; ++q) {
        const uint32_t* ranks = b[4 * q / kVector * 4 + j].pairs + 4 * q % kVector / 2;
        const Quad upper = hidden[0][q], lower = hidden[1][q];
        if constexpr (kExpandsInTf32<T>) {
          expand_in_tf32(acc, upper, lower, ranks);
        } else {
          mma<T>(acc, Fragment{{upper.x, lower.x, upper.y, lower.y}}, ranks[0], ranks[1]);
        }
      }
      y.pairs[j] = pack<T>(acc[0], acc[1]), next_y.pairs[j] = pack<T>(acc[2], acc[3]);
    }
  }

  const Tile<C>& tile_;
  Stream<C>& stream_;
  Hidden hidden_[C::kSlices][C::kPairOctets];
};

}  // namespace tilewright::lora::moe
