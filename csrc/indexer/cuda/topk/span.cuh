// A selecting block's part of a row of radix keys, which it reads 16 to a thread at a time.
#pragma once

#include "csrc/indexer/cuda/topk/cut.cuh"

namespace tilewright::indexer::topk {

// A thread's keys in one step: two runs of eight, so that the marks of each make a byte.
struct Handful {
  static constexpr int kKeys = 16, kRunKeys = 8;
  static constexpr int kRunsApart = kSelectThreads * kRunKeys, kStepKeys = kSelectThreads * kKeys;

  RadixKey radix_keys[kKeys];
  int first;

  static constexpr int offset(int i) { return i / kRunKeys * kRunsApart + i % kRunKeys; }

  // A bit for each key that reaches `floor`.
  __device__ uint32_t marks(RadixKey floor) const {
    uint32_t marks = 0;
    unrolled<kKeys>([&](int i) {
      if (radix_keys[i] >= floor) marks |= 1 << i;
    });
    return marks;
  }

  __device__ void read_four(int i, const RadixKey* source) {
    const uint4 four = *reinterpret_cast<const uint4*>(source);
    memcpy(radix_keys + 4 * i, &four, sizeof(four));
  }

  // What lies past `length` counts as no key.
  __device__ void read(const RadixKey* span, int length, int start) {
    first = start;
    const auto fetch = [&](int i) { read_four(i, span + first + offset(4 * i)); };
    if (first + offset(kKeys - 1) < length) return unrolled<kKeys / 4>(fetch);
    unrolled<kKeys / 4>([&](int i) {
      if (offset(4 * i) < length - first) fetch(i);
    });
    unrolled<kKeys>([&](int i) {
      if (offset(i) >= length - first) radix_keys[i] = kNoKey;
    });
  }
};

class Span {
 public:
  // Whole vectors of keys can be read.
  __device__ Span(const RadixKey* radix_keys, int length)
      : radix_keys_(radix_keys), length_(length) {
    held_.first = -1;
  }

  __device__ int length() const { return length_; }
  __device__ RadixKey operator[](int index) const { return radix_keys_[index]; }

  // Calls `visit` with each handful, up to a multiple of 16 keys. A span of one step is read once.
  template <class Visit>
  __device__ void for_each(Visit visit) {
#pragma unroll 1
    for (int first = threadIdx.x * Handful::kRunKeys; first < round_up(length_, 16);
         first += Handful::kStepKeys) {
      if (held_.first != first) held_.read(radix_keys_, length_, first);
      const int ahead = first + Handful::kStepKeys + threadIdx.x * Handful::kRunKeys;
      if (ahead < length_) prefetch_line(radix_keys_ + ahead);
      visit(held_);
    }
  }

  // A step's worth of keys from all over a longer span, 16 neighbours to a thread.
  __device__ Handful sample() const {
    Handful sample;
    const int first = threadIdx.x * uint32_t(length_ / Handful::kKeys) / kSelectThreads * Handful::kKeys;
    unrolled<Handful::kKeys / 4>([&](int i) { sample.read_four(i, radix_keys_ + first + 4 * i); });
    return sample;
  }

 private:
  const RadixKey* const radix_keys_;
  const int length_;
  Handful held_ = {};
};

}  // namespace tilewright::indexer::topk
