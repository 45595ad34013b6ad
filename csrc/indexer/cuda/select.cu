// The top-k's second kernel: the exact selection, by a cluster of blocks for each row of radix keys.
//
// Each block takes a span of the row (topk/span.cuh). A first pass counts its keys, which narrows
// the cut down to one bin (topk/cut.cuh). A second marks with a bit each key in or above that bin,
// and lists those in it. The narrowing goes on in the lists, and their losers are unmarked. The
// marks then give the positions in order, so nothing is sorted and no pass has a barrier inside.
//
// A block with too many keys in the bin counts its whole span again, and lists a narrower bin. One
// that has a long row to itself tries to spare the first pass: it guesses a floor from a sample.
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/indexer/cuda/topk/sequence.cuh"
#include "csrc/indexer/cuda/topk/span.cuh"

namespace tilewright::indexer {
namespace topk {

constexpr int kMaxListed = 4096;
constexpr int kMinGuessed = 3 * Handful::kStepKeys;
constexpr int kMaxMarked = 1 << 17;  // in shared memory. topk/cuda.py knows this
constexpr int kSelectWarps = kSelectThreads / kWarpSize;

// A row's sequence, and how many of its keys the row sees: none if it has no sequence.
struct alignas(8) Owner {
  int visible, sequence;
};

struct SelectMemory {
  Cut::Memory cut;
  alignas(4) uint16_t marks[kMaxMarked / 16];
  RadixKey listed_keys[kMaxListed];
  int listed_indices[kMaxListed], listed;
  int warp_totals[2][kSelectWarps];
  Owner owner;
};

class Selection {
 public:
  __device__ Selection(SelectMemory& memory, Cut& cut, Span span, uint16_t* marks, int wanted)
      : memory_(memory), cut_(cut), span_(span), marks_(marks), wanted_(wanted) {}

  // Lists the keys that reach a floor which a sample suggests. Returns whether that went well.
  __device__ bool list_by_guess() {
    const int expected = float(wanted_) * Handful::kStepKeys / span_.length();
    const int taken = expected + expected / 4 + 24;  // 5 standard deviations more
    if (span_.length() < kMinGuessed || float(taken) * span_.length() > 0.9f * kMaxListed * Handful::kStepKeys)
      return false;
    const Handful sample = span_.sample();
    for (const RadixKey radix_key : sample.radix_keys) cut_.count_any(radix_key);
#pragma unroll 1
    while (!cut_.narrow(taken) && cut_.bin().within.all > taken / 8) {
      for (const RadixKey radix_key : sample.radix_keys) cut_.count(radix_key);
    }
    sift(cut_.bin().floor, [](const Handful&, uint32_t marks) { return marks; });
    const bool went_well = wanted_ <= memory_.listed && memory_.listed <= kMaxListed;
    cut_.clear();
    __syncthreads();
    if (!went_well && threadIdx.x == 0) memory_.listed = 0;
    return went_well;
  }

  // Marks the keys above the cut and at it.
  __device__ void mark(bool is_listed) {
    const Bin& bin = cut_.bin();
    for_each_key(is_listed, [&](RadixKey radix_key) { cut_.count_any(radix_key); });
#pragma unroll 1
    for (bool is_found = false; !is_found;) {
      is_found = cut_.narrow(wanted_);
      if (!is_listed && (is_found || bin.own <= kMaxListed)) {
        sift(bin.floor, [&](const Handful& handful, uint32_t marks) {
          return is_found ? 0 : marks ^ handful.marks(bin.floor + (1u << bin.bits));
        });
        is_listed = true;
      }
      if (!is_found) for_each_key(is_listed, [&](RadixKey radix_key) { cut_.count(radix_key); });
    }
    for_each_listed([&](int i) {
      if (memory_.listed_keys[i] >= bin.floor) return;
      const uint32_t index = memory_.listed_indices[i];
      atomicAnd(reinterpret_cast<uint32_t*>(marks_) + index / 32, ~(1u << index % 32));
    });
    __syncthreads();
  }

  // Unmarks the ties that lose, and returns the place in the result of this thread's first key.
  __device__ int settle() const {
    const Bin& bin = cut_.bin();
    const int ties = wanted_ - bin.above.all;
    if (bin.within.all > ties) {  // they go to the earlier positions
      int tied = 0;
      for_each_marked([&](int index) { tied += span_[index] == bin.floor; });
      int left = ties - bin.within.earlier - sum_before(tied, memory_.warp_totals[0]);
      if (left < tied) {
        for_each_marked([&](uint32_t index) {
          if (span_[index] == bin.floor && --left < 0) marks_[index / 16] &= ~(1 << index % 16);
        });
      }
    }
    int count = 0;
    for_each_word([&](int word) { count += __popc(marks_[word]); });
    const int earlier = bin.above.earlier + min(bin.within.earlier, ties);
    return earlier + sum_before(count, memory_.warp_totals[1]);
  }

  // In order. Each thread has a piece of the span, the first thread the first.
  template <class Visit>
  __device__ void for_each_marked(Visit visit) const {
    for_each_word([&](int word) {
#pragma unroll 1
      for (uint32_t marks = marks_[word]; marks; marks &= marks - 1)
        visit(16 * word + __ffs(marks) - 1);
    });
  }

  // In the whole row.
  __device__ int chosen() const {
    return min(cut_.bin().above.all + cut_.bin().within.all, wanted_);
  }

 private:
  // Marks the keys that reach `floor`. Lists those that `to_list` picks, as long as they fit.
  template <class ToList>
  __device__ void sift(RadixKey floor, ToList to_list) {
    span_.for_each([&](const Handful& handful) {
      const uint32_t marks = handful.marks(floor), listed = to_list(handful, marks);
      unrolled<2>([&](int run) {
        const uint32_t index = handful.first + run * Handful::kRunsApart;
        if (index < round_up(span_.length(), 16))
          reinterpret_cast<uint8_t*>(marks_)[index / 8] = marks >> 8 * run;
      });
      if (!listed) return;
      int place = atomicAdd(&memory_.listed, __popc(listed));
      if (place + __popc(listed) > kMaxListed) return;
      unrolled<Handful::kKeys>([&](int i) {
        if (!(listed >> i & 1)) return;
        memory_.listed_keys[place] = handful.radix_keys[i];
        memory_.listed_indices[place++] = handful.first + Handful::offset(i);
      });
    });
    __syncthreads();
  }

  template <class Visit>
  __device__ void for_each_key(bool is_listed, Visit visit) {
    if (is_listed) return for_each_listed([&](int i) { visit(memory_.listed_keys[i]); });
    span_.for_each([&](const Handful& handful) {
      for (const RadixKey radix_key : handful.radix_keys) visit(radix_key);
    });
  }

  template <class Visit>
  __device__ void for_each_listed(Visit visit) const {
#pragma unroll 1
    for (int i = threadIdx.x, end = memory_.listed; i < end; i += kSelectThreads) visit(i);
  }

  template <class Visit>
  __device__ void for_each_word(Visit visit) const {
    const int words = ceil_div(span_.length(), 16), share = ceil_div(words, kSelectThreads);
    const int first = threadIdx.x * share, last = min(first + share, words);
#pragma unroll 1
    for (int word = first; word < last; ++word) visit(word);
  }

  // Over the block's threads.
  __device__ static int sum_before(int value, int (&totals)[kSelectWarps]) {
    const int through = running_sum(value);
    if (lane_index() == kWarpSize - 1) totals[warp_index()] = through;
    __syncthreads();
    const int total = lane_index() < warp_index() ? totals[lane_index()] : 0;
    return through - value + __reduce_add_sync(kAllLanes, total);
  }

  SelectMemory& memory_;
  Cut& cut_;
  Span span_;
  uint16_t* const marks_;
  const int wanted_;
};

// For the whole block. Of sequences that overlap, the last wins.
__device__ __forceinline__ Owner find_owner(const TopKParams& p, int row, Owner& owner) {
  if (threadIdx.x == 0) owner = {};
  __syncthreads();
#pragma unroll 1
  for (int sequence = threadIdx.x; sequence < p.sequences; sequence += kSelectThreads) {
    const Rows rows = rows_of_sequence(p, sequence);
    if (row < rows.first || row >= rows.first + rows.count) continue;
    atomicMax(reinterpret_cast<unsigned long long*>(&owner),
              int64_t{sequence} << 32 | (rows.visible + row - rows.first));
  }
  __syncthreads();
  return owner;
}

__global__ void __launch_bounds__(kSelectThreads, 2) select(const __grid_constant__ TopKParams p) {
  extern __shared__ SelectMemory select_memory[];
  SelectMemory& memory = *select_memory;
  pdl_launch_dependents();
  const int row = blockIdx.x / p.cluster, rank = blockIdx.x % p.cluster;
  Cut cut(memory.cut, p.cluster, rank);
  cut.clear();
  if (threadIdx.x == 0) memory.listed = 0;
  const Owner owner = find_owner(p, row, memory.owner);
  const int share = round_up(ceil_div(owner.visible, p.cluster), 32);
  const int first = min(rank * share, owner.visible);
  const int64_t start = int64_t{p.pitch} * row + first;
  int* const result = p.indices.data + (int64_t{p.first_token} + row) * p.indices.strides[0];
  pdl_wait();
  if (p.knob == 3) return;

  int chosen = 0;
  if (owner.visible) {
    Selection selection(memory, cut, {p.radix_keys + start, min(share, owner.visible - first)},
                        share <= kMaxMarked ? memory.marks : p.marks + start / 16,
                        min(p.top_k, owner.visible));
    selection.mark(p.cluster == 1 && p.knob != 5 && selection.list_by_guess());
    const int place = selection.settle();
    int* target = result + place * p.indices.strides[1];
    const auto write = [&](int value) { *target = value, target += p.indices.strides[1]; };
    if (p.return_slots) {
      selection.for_each_marked([&](int index) {
        const uint32_t key = first + index;
        write(read_index(p.table, owner.sequence, key / p.page) * p.page + key % p.page);
      });
    } else {
      selection.for_each_marked([&](int index) { write(first + index); });
    }
    chosen = selection.chosen();
  }
#pragma unroll 1
  for (int place = chosen + rank * kSelectThreads + threadIdx.x; place < p.top_k;
       place += p.cluster * kSelectThreads)
    result[place * p.indices.strides[1]] = -1;
  if (p.cluster > 1) cut.sync_blocks();
}

}  // namespace topk

Kernel<TopKParams> select_kernel(const TopKParams& p) {
  return {topk::select,
          {p.rows * p.cluster, topk::kSelectThreads, p.knob == 6 ? 120000 : int(sizeof(topk::SelectMemory)), p.cluster, 1, p.knob == 7}};
}

}  // namespace tilewright::indexer
