// Radix keys that a selecting block goes through, in runs of eight to a thread.
#pragma once

#include "csrc/common/cuda/ptx/tma.cuh"
#include "csrc/indexer/cuda/topk/cut.cuh"

namespace tilewright::indexer::topk {

struct Run {
  static constexpr int kKeys = 8;

  RadixKey radix_keys[kKeys];

  // Two vectors, this many keys apart.
  __device__ void read(const RadixKey* source, int apart) {
    const uint4 fours[] = {*reinterpret_cast<const uint4*>(source),
                           *reinterpret_cast<const uint4*>(source + apart)};
    memcpy(radix_keys, fours, sizeof(fours));
  }

  // A bit for each key that reaches `floor`, which is not 0. Carries halve the instructions.
  __device__ uint32_t marks(RadixKey floor) const {
    uint32_t marks = 0;
    unrolled<kKeys>([&](int i) {
      asm("{ .reg .b32 sum; add.cc.u32 sum, %1, %2; addc.u32 %0, %0, %0; }"
          : "+r"(marks)
          : "r"(radix_keys[kKeys - 1 - i]), "r"(-floor));
    });
    return marks;
  }
};

// A block's part of a row. One that fits a step is read once, and stays in registers.
class Span {
 public:
  static constexpr int kRuns = 4;
  static constexpr int kRunsApart = kSelectThreads * Run::kKeys, kStepKeys = kRuns * kRunsApart;

  // It starts on a multiple of 64 keys, and after its `length` there are none up to the next.
  __device__ Span(const RadixKey* radix_keys, int length)
      : radix_keys_(radix_keys), length_(length) {
    if (is_held()) read(own_first());
  }

  __device__ bool is_held() const { return length_ <= kStepKeys; }
  __device__ const RadixKey& operator[](int index) const { return radix_keys_[place_of(index)]; }

  // Asks the L2 for the first step of this many keys.
  __device__ static void prefetch(const RadixKey* radix_keys, int length) {
    if (threadIdx.x == 0 && length > 0)
      tma_prefetch_1d(radix_keys, sizeof(RadixKey) * round_up(min(length, kStepKeys), 64));
  }

  // Calls `visit` with the thread's first index in each step, once it has that step's runs.
  template <class Visit>
  __device__ void for_each_step(Visit visit) {
#pragma unroll 1
    for (int first = own_first(); first < end(); first += kStepKeys) {
      if (!is_held()) {
        read(first);
        prefetch(radix_keys_ + first + kStepKeys, length_ - first - kStepKeys);
      }
      visit(first);
    }
  }

  // Calls `visit` with each run of that step and its number, up to a multiple of 16 keys.
  template <class Visit>
  __device__ void for_each_run(int first, Visit visit) const {
    unrolled<kRuns>([&](int i) {
      if (i * kRunsApart < end() - first) visit(runs_[i], i);
    });
  }

 private:
  __device__ static int own_first() { return threadIdx.x * Run::kKeys; }
  __device__ int end() const { return (length_ + 15) & ~15; }

  __device__ void read(int first) {
    const RadixKey* const source = &(*this)[first];
    for_each_run(first, [&](auto&, int i) { runs_[i].read(source + i * kRunsApart, place_of(4)); });
  }

  const RadixKey* const radix_keys_;
  const int length_;
  Run runs_[kRuns];
};

}  // namespace tilewright::indexer::topk
