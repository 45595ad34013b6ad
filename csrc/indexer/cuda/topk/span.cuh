// Radix keys that a selecting block goes through, in runs of eight to a thread.
#pragma once

#include "csrc/indexer/cuda/topk/cut.cuh"

namespace tilewright::indexer::topk {

struct Run {
  static constexpr int kKeys = 8;

  RadixKey radix_keys[kKeys];

  __device__ void read(const RadixKey* source) {
    const uint4 fours[] = {*reinterpret_cast<const uint4*>(source),
                           *reinterpret_cast<const uint4*>(source + 4)};
    memcpy(radix_keys, fours, sizeof(fours));
  }

  // A bit for each key that reaches `floor`, which is not 0. Carries halve the instructions.
  __device__ uint8_t marks(RadixKey floor) const {
    uint32_t marks = 0;
    unrolled<kKeys>([&](int i) {
      asm("{ .reg .b32 sum; add.cc.u32 sum, %1, %2; addc.u32 %0, %0, %0; }"
          : "+r"(marks)
          : "r"(radix_keys[kKeys - 1 - i]), "r"(-floor));
    });
    return marks;
  }
};

// A block's part of a row, a sample of that, or a list of its best keys. Whatever fits one step is
// read once, and stays in registers.
class Span {
  static constexpr int kRuns = 4;

 public:
  static constexpr int kRunsApart = kSelectThreads * Run::kKeys, kStepKeys = kRuns * kRunsApart;
  static constexpr int kSampleKeys = 2 * kRunsApart, kMaxListed = kRunsApart;

  // After its `length`, there are no keys up to a multiple of 16.
  __device__ Span(const RadixKey* radix_keys, int length) : radix_keys_(radix_keys) {
    hold_part(length);
  }

  __device__ int length() const { return length_; }
  __device__ bool is_held() const { return length_ <= kStepKeys; }

  __device__ void hold_part(int length) {
    length_ = length;
    forget();
    if (is_held()) read(own_first());
  }

  // 16 neighbours for each thread, from all over a part of this length.
  __device__ void hold_sample(int length) {
    const uint32_t first = threadIdx.x * uint32_t(length / 16) / kSelectThreads * 16;
    forget();
    unrolled<2>([&](int i) { runs_[i].read(radix_keys_ + first + i * Run::kKeys); });
    length_ = kSampleKeys;
  }

  __device__ void hold_listed(const int* indices, int count) {
    forget();
    unrolled<Run::kKeys>([&](int i) {
      const int place = own_first() + i;
      runs_[0].radix_keys[i] = place < count ? radix_keys_[indices[place]] : kNoKey;
    });
    length_ = count;
  }

  // Calls `visit` with each of the thread's runs and its first index, up to a multiple of 16 keys.
  template <class Visit>
  __device__ void for_each(Visit visit) {
#pragma unroll 1
    for (int first = own_first(); first < end(); first += kStepKeys) {
      if (!is_held()) read(first);
      unrolled<kRuns>([&](int i) {
        if (i * kRunsApart < end() - first) visit(runs_[i], first + i * kRunsApart);
      });
    }
  }

 private:
  __device__ static int own_first() { return unhoisted(threadIdx.x) * Run::kKeys; }
  __device__ int end() const { return (length_ + 15) & ~15; }

  // Frees the registers.
  __device__ void forget() {
    for (Run& run : runs_) run = {};
  }

  __device__ void read(int first) {
    unrolled<kRuns>([&](int i) {
      if (i * kRunsApart < end() - first) runs_[i].read(radix_keys_ + first + i * kRunsApart);
    });
  }

  const RadixKey* const radix_keys_;
  int length_;
  Run runs_[kRuns];
};

}  // namespace tilewright::indexer::topk
