// The sums of finish_few.cu, in which a warp has one row, with four columns in each lane. Some come
// in two orders: the quickest, and that of `project` and `encode`.
#pragma once

#include "csrc/indexer/cuda/prolog/moments.cuh"
#include "csrc/indexer/cuda/prolog/quantiser.cuh"
#include "csrc/indexer/cuda/prolog/roles.cuh"

namespace tilewright::indexer::few {

constexpr int kRows = 16, kThreads = kRows * kWarpSize;
constexpr int kMaxParts = 64;  // of x

struct alignas(16) Four {
  float values[4];

  __device__ float& operator[](int i) { return values[i]; }
  __device__ void round() { round_to_bf16(values), round_to_bf16(values + 2); }
};

__device__ __forceinline__ Four load_four(const float* row) {
  const float4 four = __ldcg(reinterpret_cast<const float4*>(row) + lane_index());
  return {four.x, four.y, four.z, four.w};
}

// Adds this lane's columns of every `step`-th part from `first` on, several loads at a time.
template <class Acc>
__device__ __forceinline__ Four add_parts(const FewProduct& product, int token, int column,
                                          int first, int step) {
  constexpr int kAtOnce = 4;
  Acc total[4] = {};
#pragma unroll 1
  for (; first < product.parts; first += kAtOnce * step) {
    Four terms[kAtOnce] = {};
    unrolled<kAtOnce>([&](int i) {
      const int part = first + i * step, row = token * product.parts + part;
      if (part < product.parts) terms[i] = load_four(product.sums + row * product.columns + column);
    });
    unrolled<4 * kAtOnce>(
        [&](int i) { total[i % 4] += reinterpret_cast<Acc&>(terms[i / 4][i % 4]); });
  }
  return {float(total[0]), float(total[1]), float(total[2]), float(total[3])};
}

// The sum of a head weight's parts, which it loads at once. A lane has up to two.
template <bool kOrdered>
class WeightSum {
 public:
  __device__ WeightSum(const FewProduct& of_x, int token, int head) : parts_(of_x.parts) {
    const float* terms = of_x.sums + token * parts_ * kSumColumns + kHeadDim + head;
    const auto term = [&](int part) {
      return part < parts_ ? __ldcg(terms + part * kSumColumns) : 0;
    };
    early_ = term(lane_index()), late_ = term(kWarpSize + lane_index());
  }

  __device__ float total() const {
    if constexpr (kOrdered) {
      __shared__ Four all[kRows][kMaxParts / 4];
      Four* const terms = all[warp_index()];
      terms[lane_index() / 4][lane_index() % 4] = early_;
      terms[(kWarpSize + lane_index()) / 4][lane_index() % 4] = late_;
      __syncwarp();
      float sum = 0;
#pragma unroll 1
      for (int first = 0; 4 * first < parts_; first += 4) {
        unrolled<4>([&](int i) {
          Four four = terms[first + i];
          unrolled<4>([&](int j) { sum += four[j]; });
        });
      }
      return sum;
    } else {
      return sum_of_lanes(early_ + late_);
    }
  }

 private:
  const int parts_;
  float early_, late_;
};

// A key on its way through LayerNorm. The whole block adds its parts, and its first warp goes on.
template <class T, bool kOrdered>
class KeySums;

template <class T>
class KeySums<T, false> {
 public:
  __device__ KeySums(const FewProduct& of_x, int token) {
    if (const int warp = warp_index(); warp < kAdders) {
      subtotal(warp) = add_parts<float>(of_x, token, 0, warp, kAdders);
    }
    __syncthreads();
  }

  __device__ Four normalised(Four gamma, Four beta, float eps) const {
    Four key = {};
    unrolled<kAdders>([&](int warp) {
      Four term = subtotal(warp);
      unrolled<4>([&](int i) { key[i] += term[i]; });
    });
    if constexpr (!kIsInt8<T>) key.round();
    const float mean = sum_of_lanes((key[0] + key[1]) + (key[2] + key[3])) * (1.0f / kHeadDim);
    float squares = 0;
    unrolled<4>([&](int i) { key[i] -= mean, squares = fmaf(key[i], key[i], squares); });
    const float gain = rsqrtf(sum_of_lanes(squares) * (1.0f / kHeadDim) + eps);
    unrolled<4>([&](int i) { key[i] = fmaf(key[i] * gain, gamma[i], beta[i]); });
    return key;
  }

 private:
  static constexpr int kAdders = 8;

  __device__ static Four& subtotal(int warp) {
    __shared__ Four subtotals[kAdders][kWarpSize];
    return subtotals[warp][lane_index()];
  }
};

// A thread loads some parts of one column. The warpgroups then take turns to add theirs.
template <class T>
class KeySums<T, true> {
 public:
  __device__ KeySums(const FewProduct& of_x, int token) {
    constexpr int kOwnParts = kMaxParts / (kThreads / kHeadDim);
    const int column = threadIdx.x % kHeadDim, own_first = threadIdx.x / kHeadDim * kOwnParts;
    const float* source = of_x.sums + (token * of_x.parts + own_first) * kSumColumns + column;
    float terms[kOwnParts] = {};
    unrolled<kOwnParts>([&](int i) {
      if (own_first + i < of_x.parts) terms[i] = __ldcg(source + i * kSumColumns);
    });
#pragma unroll 1
    for (int first = 0; first < of_x.parts; first += kOwnParts) {
      if (first == own_first) {
        float sum = first ? total(column) : 0;
        unrolled<kOwnParts>([&](int i) { sum += terms[i]; });
        const bool rounds = !kIsInt8<T> && first + kOwnParts >= of_x.parts;
        total(column) = rounds ? as_bf16(sum) : sum;
      }
      __syncthreads();
    }
  }

  // There are no registers to hold the key in four lanes, so `volatile` has it read twice.
  __device__ Four normalised(Four gamma, Four beta, float eps) const {
    const auto read = [&](int b) {
      float4 four;
      asm volatile("ld.volatile.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w)
                   : "r"(shared_address(&total(16 * b + 2 * lane_part())))
                   : "memory");
      return four;
    };
    const Moments moments(read, eps);
    Four key;
    unrolled<4>([&](int i) {
      key[i] = moments.normalised(total(4 * lane_index() + i), gamma[i], beta[i]);
    });
    return key;
  }

 private:
  __device__ static float& total(int column) {
    __shared__ alignas(16) float totals[kHeadDim];
    return totals[place_of_sum(column)];
  }
};

}  // namespace tilewright::indexer::few
