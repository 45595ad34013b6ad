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

  __device__ int index(int i) const { return first + i / kRunKeys * kRunsApart + i % kRunKeys; }

  // A bit for each key that reaches `floor`.
  __device__ uint32_t marks(RadixKey floor) const {
    uint32_t marks = 0;
    unrolled<kKeys>([&](int i) {
      if (radix_keys[i] >= floor) marks |= 1 << i;
    });
    return marks;
  }
};

class Span {
 public:
  // Whole runs of keys can be read.
  __device__ Span(const RadixKey* radix_keys, int length)
      : radix_keys_(radix_keys), length_(length) {
    read(own_first());
  }

  __device__ int length() const { return length_; }
  __device__ RadixKey operator[](int index) const { return radix_keys_[index]; }

  // Calls `visit` with each handful, in which what lies past the end is no key. The next is read
  // meanwhile, and after the last the first again: a short span never leaves the registers.
  template <class Visit>
  __device__ void for_each(Visit visit) {
#pragma unroll 1
    for (int first = own_first(); first < length_; first += Handful::kStepKeys) {
      Handful handful = next_;
      if (length_ > Handful::kStepKeys)
        read(first + Handful::kStepKeys < length_ ? first + Handful::kStepKeys : own_first());
      if (handful.index(Handful::kKeys - 1) >= length_) {
        unrolled<Handful::kKeys>([&](int i) {
          if (handful.index(i) >= length_) handful.radix_keys[i] = kNoKey;
        });
      }
      visit(handful);
    }
  }

 private:
  __device__ static int own_first() { return threadIdx.x * Handful::kRunKeys; }

  __device__ void read(int first) {
    next_.first = first;
    unrolled<Handful::kKeys / 4>([&](int i) {
      if (next_.index(4 * i) >= length_) return;
      const uint4 four = *reinterpret_cast<const uint4*>(radix_keys_ + next_.index(4 * i));
      memcpy(next_.radix_keys + 4 * i, &four, sizeof(four));
    });
  }

  const RadixKey* const radix_keys_;
  const int length_;
  Handful next_ = {};
};

}  // namespace tilewright::indexer::topk
