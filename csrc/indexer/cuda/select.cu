// The top-k's second kernel: the exact selection, by a cluster of blocks for each row of radix keys.
//
// Each block takes a span of the row (topk/span.cuh). A first pass counts its keys, which narrows
// the cut down to one bin (topk/cut.cuh). A second marks with a bit each key in or above that bin,
// and lists those in it. The narrowing goes on in the lists, and their losers are unmarked. The
// marks then give the positions in order, so nothing is sorted and no pass has a barrier inside.
//
// A block with too many keys in the bin counts its whole span again, and lists a narrower bin.
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/indexer/cuda/topk/sequence.cuh"
#include "csrc/indexer/cuda/topk/span.cuh"

namespace tilewright::indexer {
namespace topk {

constexpr int kMaxListed = 4096;
constexpr int kMaxMarked = 1 << 17;  // in shared memory. topk/cuda.py knows this
constexpr int kSelectWarps = kSelectThreads / kWarpSize;

// A row's sequence, and how many of its keys the row sees: none if it has no sequence.
struct alignas(8) Owner {
  int visible, sequence;
};

struct SelectMemory {
  Cut::Memory cut;
  alignas(4) uint8_t marks[kMaxMarked / 8];
  int list[kMaxListed], listed;
  int warp_totals[2][kSelectWarps];
  Owner owner;
};

class Selection {
 public:
  __device__ Selection(SelectMemory& memory, Cut& cut, Span span, uint8_t* marks, int wanted)
      : memory_(memory), cut_(cut), span_(span), marks_(marks), wanted_(wanted) {}

  // Marks the keys above the cut and at it.
  __device__ void mark() {
    span_.for_each([&](const Handful& handful) {
      for (const RadixKey radix_key : handful.radix_keys) cut_.count_any(radix_key);
    });
    bool is_listed = false;
#pragma unroll 1
    while (cut_.narrow(wanted_), !cut_.is_found(wanted_)) {
      if (!is_listed && cut_.bin().own <= kMaxListed) sift<true>(), is_listed = true;
      if (is_listed) {
        for_each_listed([&](int index) { cut_.count(span_[index]); });
      } else {
        span_.for_each([&](const Handful& handful) {
          for (const RadixKey radix_key : handful.radix_keys) cut_.count(radix_key);
        });
      }
    }
    if (!is_listed) return sift<false>();
    for_each_listed([&](int index) {
      if (span_[index] >= cut_.bin().floor) return;
      atomicAnd(reinterpret_cast<uint32_t*>(marks_) + index / 32, ~(1u << index % 32));
    });
    __syncthreads();
  }

  // Calls `write` with the place in the result and the index of each of the block's chosen keys.
  template <class Write>
  __device__ void write(Write write) {
    const Bin& bin = cut_.bin();
    const int ties = wanted_ - bin.above.all, runs = ceil_div(span_.length(), Handful::kRunKeys);
    const int share = ceil_div(runs, kSelectThreads);
    const int first = threadIdx.x * share, last = min(first + share, runs);
    const auto for_each_marked = [&](auto visit) {
#pragma unroll 1
      for (int run = first; run < last; run += 4) {
        uint32_t marks = 0;
        unrolled<4>([&](int i) { marks |= run + i < last ? marks_[run + i] << 8 * i : 0; });
#pragma unroll 1
        for (; marks; marks &= marks - 1) visit(run * Handful::kRunKeys + __ffs(marks) - 1);
      }
    };
    if (bin.within.all > ties) {  // they go to the earlier positions
      int tied = 0;
      for_each_marked([&](int index) { tied += span_[index] == bin.floor; });
      int left = ties - bin.within.earlier - sum_before(tied, memory_.warp_totals[0]);
      if (left < tied) {
        for_each_marked([&](int index) {
          if (span_[index] == bin.floor && --left < 0) marks_[index / 8] &= ~(1 << index % 8);
        });
      }
    }
    int count = 0;
#pragma unroll 2
    for (int run = first; run < last; ++run) count += __popc(marks_[run]);
    int place = bin.above.earlier + min(bin.within.earlier, ties);
    place += sum_before(count, memory_.warp_totals[1]);
    for_each_marked([&](int index) { write(place++, index); });
  }

  // In the whole row.
  __device__ int chosen() const {
    return min(cut_.bin().above.all + cut_.bin().within.all, wanted_);
  }

 private:
  // Marks the keys in and above the bin, and may list those in it.
  template <bool kLists>
  __device__ void sift() {
    const Bin& bin = cut_.bin();
    span_.for_each([&](const Handful& handful) {
      const uint32_t marks = handful.marks(bin.floor);
      unrolled<2>([&](int run) {
        const int index = handful.index(run * Handful::kRunKeys);
        if (index < span_.length()) marks_[index / 8u] = marks >> 8 * run;
      });
      uint32_t within = kLists ? marks ^ handful.marks(bin.floor + (1u << bin.bits)) : 0;
      if (!within) return;
#pragma unroll 1
      for (int place = atomicAdd(&memory_.listed, __popc(within)); within; within &= within - 1)
        memory_.list[place++] = handful.index(__ffs(within) - 1);
    });
    __syncthreads();
  }

  template <class Visit>
  __device__ void for_each_listed(Visit visit) const {
#pragma unroll 1
    for (int i = threadIdx.x, end = memory_.listed; i < end; i += kSelectThreads)
      visit(memory_.list[i]);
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
  uint8_t* const marks_;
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
                        share <= kMaxMarked ? memory.marks : p.marks + start / 8,
                        min(p.top_k, owner.visible));
    selection.mark();
    selection.write([&](int place, int index) {
      uint32_t value = first + index;
      if (p.return_slots)
        value = read_index(p.table, owner.sequence, value / p.page) * p.page + value % p.page;
      result[place * p.indices.strides[1]] = value;
    });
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
          {p.rows * p.cluster, topk::kSelectThreads, sizeof(topk::SelectMemory), p.cluster}};
}

}  // namespace tilewright::indexer
