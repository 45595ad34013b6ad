// The top-k's second kernel: the exact selection, by a cluster of blocks for each row of radix
// keys.
//
// Each block takes a part of the row (topk/span.cuh), and counts its keys until the cut is found
// (topk/cut.cuh). It then marks with a bit each key that passes. The marks give the positions in
// order, so nothing is sorted and no pass over the keys has a barrier inside.
//
// A part that does not fit in registers is first shortened to a list of the keys that reach a
// floor. A block that has the row to itself guesses the floor from a sample, and so reads it once.
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/indexer/cuda/topk/sequence.cuh"
#include "csrc/indexer/cuda/topk/span.cuh"

namespace tilewright::indexer {
namespace topk {

constexpr int kMaxListed = Span::kMaxListed;
constexpr int kMaxMarked = 1 << 17;  // in shared memory. topk/cuda.py knows this
constexpr int kSelectWarps = kSelectThreads / kWarpSize;

// A row's sequence, and how many of its keys the row sees: none if it has no sequence.
struct alignas(8) Owner {
  int visible, sequence;
};

struct SelectMemory {
  Cut::Memory cut;
  uint16_t marks[kMaxMarked / 16];
  alignas(16) int listed[kMaxListed];  // indices in the block's part
  int chosen[kMaxListed];              // indices in the span
  int warp_totals[2][kSelectWarps];
  Owner owner;
};

class Selection {
 public:
  __device__ Selection(SelectMemory& memory, Cut& cut, const RadixKey* part, int length,
                       uint16_t* marks, int wanted)
      : memory_(memory),
        cut_(cut),
        part_(part),
        span_(part, length),
        marks_(marks),
        wanted_(wanted) {}

  // Calls `write` with the place in the result and the index of each of the block's chosen keys.
  // Returns how many the whole row has.
  template <class Write>
  __device__ int run(Write write) {
    const Bin& bin = cut_.bin();
    if (!span_.is_held() && cluster_blocks() == 1) shorten_by_guess();
#pragma unroll 1
    while (narrow(wanted_), !cut_.is_found(wanted_)) {
      const int reaching = bin.above.all + bin.within.all;
      if (!span_.is_held() && reaching <= kMaxListed * cluster_blocks()) shorten(bin.floor, 0);
    }
    mark(bin.floor);
    const int ties = wanted_ - bin.above.all;
    if (bin.within.all > ties) keep_first_ties(ties - bin.within.earlier);

    const int earlier = bin.above.earlier + min(bin.within.earlier, ties);
    const Sums marked = count_marks();
#pragma unroll 1
    for (int first = 0; first < marked.total; first += kMaxListed) {
      if (first) __syncthreads();
      list_marked(memory_.chosen, marked.through - first);
#pragma unroll 1
      for (int i = threadIdx.x; i < min(marked.total - first, kMaxListed); i += kSelectThreads)
        write(earlier + first + i, index_in_part(memory_.chosen[i]));
    }
    return min(bin.above.all + bin.within.all, wanted_);
  }

 private:
  // Over the block's threads: up to and with this one, and in all.
  struct Sums {
    int through, total;
  };

  __device__ Sums scan(int value) {
    int* const totals = memory_.warp_totals[scans_++ % 2];
    const int through = running_sum(value);
    if (lane_index() == kWarpSize - 1) totals[warp_index()] = through;
    __syncthreads();
    const int total = lane_index() < kSelectWarps ? totals[lane_index()] : 0;
    return {through + __reduce_add_sync(kAllLanes, lane_index() < warp_index() ? total : 0),
            __reduce_add_sync(kAllLanes, total)};
  }

  __device__ int index_in_part(int index) const {
    return is_listed_ ? memory_.listed[index] : index;
  }

  __device__ void narrow(int wanted) {
    const auto count = cut_.counter();
    span_.for_each([&](const Run& run, int) {
      for (const RadixKey radix_key : run.radix_keys) count(radix_key);
    });
    cut_.narrow(wanted);
  }

  // Goes on with the keys that reach `floor`, if there are at least `least` and the list holds
  // them.
  __device__ void shorten(RadixKey floor, int least) {
    mark(floor);
    const Sums marked = count_marks();
    if (marked.total < least || marked.total > kMaxListed) return;
    list_marked(memory_.listed, marked.through);
    span_.hold_listed(memory_.listed, marked.total);
    is_listed_ = true;
  }

  __device__ void shorten_by_guess() {
    const int length = span_.length();
    const float share = float(Span::kSampleKeys) / length;
    const int taken = 1.25f * share * wanted_ + 24;  // 5 standard deviations more than its share
    if (taken > 0.9f * share * kMaxListed) return;
    span_.hold_sample(length);
#pragma unroll 1
    while (narrow(taken), !cut_.is_found(taken + taken / 8));
    span_.hold_part(length);
    shorten(cut_.bin().floor, wanted_);
    cut_.restart();
    __syncthreads();
  }

  __device__ void mark(RadixKey floor) {
    span_.for_each([&](const Run& run, uint32_t first) {
      reinterpret_cast<uint8_t*>(marks_)[first / Run::kKeys] = run.marks(floor);
    });
    __syncthreads();
  }

  // Of the marked keys that are at the cut, unmarks all but the first `kept`.
  __device__ void keep_first_ties(int kept) {
    const auto is_tied = [&](int index) { return part_[index_in_part(index)] == cut_.bin().floor; };
    int tied = 0;
    for_each_marked([&](int index) { tied += is_tied(index); });
    int surplus = scan(tied).through - kept;
    if (surplus <= 0) return;
    for_each_marked([&](uint32_t index) {
      if (is_tied(index) && surplus-- > 0) marks_[index / 16] &= ~(1 << index % 16);
    });
  }

  __device__ Sums count_marks() {
    int count = 0;
    for_each_word([&](int word) { count += __popc(marks_[word]); });
    return scan(count);
  }

  // The thread's last marked key goes before place `end`. What falls outside the list is left out.
  __device__ void list_marked(int (&list)[kMaxListed], int end) const {
    for_each_marked([&](int index) {
      if (static_cast<uint32_t>(--end) < kMaxListed) list[end] = index;
    });
    __syncthreads();
  }

  // Each thread has a piece of the marks, the first thread the first, and goes through it
  // backwards.
  template <class Visit>
  __device__ void for_each_word(Visit visit) const {
    const uint32_t words = (span_.length() + 15u) / 16;
    const int share = (words + kSelectThreads - 1) / kSelectThreads, first = threadIdx.x * share;
#pragma unroll 1
    for (int word = min(first + share, int(words)) - 1; word >= first; --word) visit(word);
  }

  template <class Visit>
  __device__ void for_each_marked(Visit visit) const {
    for_each_word([&](int word) {
#pragma unroll 1
      for (uint32_t marks = marks_[word]; marks;) {
        const int bit = 31 - __clz(marks);
        marks ^= 1 << bit;
        visit(16 * word + bit);
      }
    });
  }

  SelectMemory& memory_;
  Cut& cut_;
  const RadixKey* const part_;
  Span span_;
  uint16_t* const marks_;
  const int wanted_;
  bool is_listed_ = false;
  uint32_t scans_ = 0;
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
  Cut cut(memory.cut);
  const int row = blockIdx.x;
  const Owner owner = uniform(find_owner(p, row, memory.owner));
  const int share = (((owner.visible - 1) >> (31 - __clz(cluster_blocks()))) + 16) & ~15;
  const int first = cluster_rank() * share, length = max(min(share, owner.visible - first), 0);
  const int64_t start = int64_t{p.pitch} * row + first;
  int* const result = p.indices.data + (int64_t{p.first_token} + row) * p.indices.strides[0];
  if (cluster_blocks() > 1) cluster_wait();
  pdl_wait();
  if (p.knob == 3) return;

  int chosen = 0;
  if (owner.visible) {
    uint16_t* const marks = length <= kMaxMarked ? memory.marks : p.marks + start / 16;
    Selection selection(memory, cut, p.radix_keys + start, length, marks,
                        min(p.top_k, owner.visible));
    chosen = selection.run([&](int place, int index) {
      uint32_t key = first + min(index, length - 1);
      if (p.return_slots)
        key = read_index(p.table, owner.sequence, key / p.page) * p.page + key % p.page;
      result[place * p.indices.strides[1]] = key;
    });
  }
#pragma unroll 1
  for (int place = chosen + cluster_rank() * kSelectThreads + threadIdx.x; place < p.top_k;
       place += cluster_blocks() * kSelectThreads)
    result[place * p.indices.strides[1]] = -1;
}

}  // namespace topk

// Blocks start as the scoring leaves each SM, and would crowd onto the first to come free. So a
// launch that the SMs hold all at once asks for too much shared memory to share one.
Kernel<TopKParams> select_kernel(const TopKParams& p, int cluster, int num_sms) {
  constexpr int kOverHalf = 116 << 10;
  const int bytes =
      p.rows * cluster <= num_sms && p.knob != 6 ? kOverHalf : sizeof(topk::SelectMemory);
  return {topk::select, {p.rows, topk::kSelectThreads, bytes, 1, cluster}};
}

}  // namespace tilewright::indexer
