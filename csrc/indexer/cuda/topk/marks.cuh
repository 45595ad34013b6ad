// A bit for each key of a selecting block's span, and the positions that those bits give in order.
#pragma once

#include "csrc/indexer/cuda/topk/span.cuh"

namespace tilewright::indexer::topk {

// Each thread goes through a piece of the bits, the first thread the first, and does so backwards.
class Marks {
  static constexpr int kWarps = kSelectThreads / kWarpSize;

 public:
  static constexpr int kMaxShared = 1 << 17;  // topk/cuda.py gives longer spans scratch memory

  struct Memory {
    alignas(4) uint16_t words[kMaxShared / 16];
    int warp_totals[2][kWarps];
  };

  // Over the block's threads: up to and with this one, and in all.
  struct Sums {
    int through, total;
  };

  __device__ Marks(Memory& memory, uint16_t* scratch, int length)
      : memory_(memory), words_(length <= kMaxShared ? memory.words : scratch), length_(length) {}

  __device__ void set_run(uint32_t first, uint32_t bits) const {
    reinterpret_cast<uint8_t*>(words_)[first / Run::kKeys] = bits;
  }

  // For any thread.
  __device__ void clear(uint32_t index) const {
    atomicAnd(reinterpret_cast<uint32_t*>(words_) + index / 32, ~(1u << index % 32));
  }

  // For the whole block. Of the marked keys that are tied, clears all but the first `kept`.
  template <class IsTied>
  __device__ void keep_first(int kept, IsTied is_tied) const {
    int tied = 0;
    for_each([&](int index) { tied += is_tied(index); });
    int surplus = scan(tied, memory_.warp_totals[0]).through - kept;
    if (surplus <= 0) return;
    for_each([&](uint32_t index) {
      if (is_tied(index) && surplus-- > 0) words_[index / 16] &= ~(1 << index % 16);
    });
  }

  // For the whole block, once.
  __device__ Sums count() const {
    int count = 0;
    for_each_word([&](int word) { count += __popc(words_[word]); });
    return scan(count, memory_.warp_totals[1]);
  }

  template <class Visit>
  __device__ void for_each(Visit visit) const {
    for_each_word(
        [&](int word) { for_each_bit(words_[word], [&](int bit) { visit(16 * word + bit); }); });
  }

  template <class Visit>
  __device__ static void for_each_bit(uint32_t bits, Visit visit) {
#pragma unroll 1
    while (bits) {
      const int bit = 31 - __clz(bits);
      bits ^= 1u << bit;
      visit(bit);
    }
  }

 private:
  __device__ static Sums scan(int value, int (&totals)[kWarps]) {
    const int through = running_sum(value);
    if (lane_index() == kWarpSize - 1) totals[warp_index()] = through;
    __syncthreads();
    const int total = lane_index() < kWarps ? totals[lane_index()] : 0;
    return {through + __reduce_add_sync(kAllLanes, lane_index() < warp_index() ? total : 0),
            __reduce_add_sync(kAllLanes, total)};
  }

  template <class Visit>
  __device__ void for_each_word(Visit visit) const {
    const uint32_t words = (length_ + 15u) / 16;
    const int share = (words + kSelectThreads - 1) / kSelectThreads, first = threadIdx.x * share;
#pragma unroll 1
    for (int word = min(first + share, int(words)) - 1; word >= first; --word) visit(word);
  }

  Memory& memory_;
  uint16_t* const words_;
  const int length_;
};

}  // namespace tilewright::indexer::topk
