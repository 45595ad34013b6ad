// The top-k's second kernel: the exact selection, by a cluster of blocks for each row of radix
// keys.
//
// Each block takes a span of the row (topk/span.cuh), and counts its keys until the cut is found
// (topk/cut.cuh). It then marks with a bit each key that passes (topk/marks.cuh). The marks give
// the positions in order, so nothing is sorted and no pass over the keys has a barrier inside.
//
// A span that does not fit in registers is marked as soon as few enough keys reach a floor, and
// the counting goes on in a list of those. A block that has the row to itself guesses that floor
// from a sample, and so reads the row once.
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/indexer/cuda/topk/marks.cuh"
#include "csrc/indexer/cuda/topk/sequence.cuh"

namespace tilewright::indexer {
namespace topk {

constexpr int kMaxListed = 4096;

// A row's sequence, and how many of its keys the row sees: none if it has no sequence.
struct alignas(8) Owner {
  int visible, sequence;
};

struct List {
  RadixKey radix_keys[kMaxListed];
  int indices[kMaxListed];
  int lengths[3];  // one for each try
};

template <int kBlocks>
struct SelectMemory {
  typename Cut<kBlocks>::Memory cut;
  Marks::Memory marks;
  List list;
  Owner owner;
};

// A floor that a few more than `wanted` keys are likely to reach, or `kNoKey` if a list would not
// hold them. Each thread brings 16 keys of the sample.
__device__ __forceinline__ RadixKey guess_floor(Cut<1>& cut, const RadixKey* radix_keys, int length,
                                                int wanted) {
  const float share = __fdividef(16 * kSelectThreads, length);
  const int taken = 1.25f * share * wanted + 24;  // 5 standard deviations more than its share
  if (taken > 0.9f * share * kMaxListed) return kNoKey;
  const uint32_t first = threadIdx.x * uint32_t(length / 64 * 4) / kSelectThreads * 16;
  Run sample[2];
  unrolled<2>([&](int i) { sample[i].read(radix_keys + first + i * Run::kKeys, 4); });
#pragma unroll 1
  do {
    unrolled<16>([&](int i) { cut.count(sample[i / Run::kKeys].radix_keys[i % Run::kKeys]); });
  } while (!cut.narrow(taken).settles(taken + taken / 8));
  cut.restart();
  return cut.bin().floor;
}

template <int kBlocks>
class Selection {
 public:
  __device__ Selection(Cut<kBlocks>& cut, Span& span, Marks marks, List& list)
      : cut_(cut), span_(span), marks_(marks), list_(list) {}

  // Marks the keys above the cut and at it. `floor` is a guess, or `kNoKey`.
  __device__ void mark(int wanted, RadixKey floor) {
    int listed = -1;
#pragma unroll 1
    for (int round = 0;; ++round) {
      if (floor != kNoKey) {
        listed = mark_and_list(floor, list_.lengths[round]);
        if (listed > kMaxListed || (round == 0 && listed < wanted)) listed = -1;
      }
      if (listed < 0) {
        count_span();
      } else {
        for_each_listed(listed, [&](int i) { cut_.count(list_.radix_keys[i]); });
      }
      const Bin bin = cut_.narrow(wanted);
      if (bin.settles(wanted)) break;
      const bool may_fit = bin.above.all + bin.within.all <= kMaxListed * kBlocks;
      floor = listed < 0 && !span_.is_held() && may_fit ? bin.floor : kNoKey;
    }
    floor = cut_.bin().floor;
    if (listed < 0) span_.for_each_step([&](int first) { mark_step(first, floor); });
    for_each_listed(listed, [&](int i) {
      if (list_.radix_keys[i] < floor) marks_.clear(list_.indices[i]);
    });
    __syncthreads();
  }

  // Calls `write` with the place in the result and the index of each of the block's chosen keys.
  // They go by way of the list, so that neighbouring threads write neighbouring places.
  template <class Write>
  __device__ void write(int wanted, Write write) const {
    const Bin bin = cut_.bin();
    const int ties = wanted - bin.above.all;
    if (bin.within.all > ties) {
      marks_.keep_first(ties - bin.within.earlier,
                        [&](int index) { return span_[index] == bin.floor; });
    }
    const int earlier = bin.above.earlier + min(bin.within.earlier, ties);
    const Marks::Sums marked = marks_.count();
#pragma unroll 1
    for (int first = 0; first < marked.total; first += kMaxListed) {
      if (first) __syncthreads();
      uint32_t place = marked.through - first;
      marks_.for_each([&](int index) {
        if (--place < kMaxListed) list_.indices[place] = index;
      });
      __syncthreads();
      for_each_listed(min(marked.total - first, kMaxListed),
                      [&](int i) { write(earlier + first + i, list_.indices[i]); });
    }
  }

 private:
  __device__ void count_span() {
    span_.for_each_step([&](int first) {
      span_.for_each_run(first, [&](const Run& run, int) {
        for (const RadixKey radix_key : run.radix_keys) cut_.count(radix_key);
      });
    });
  }

  // Returns the marks too, a byte for each run.
  __device__ uint32_t mark_step(int first, RadixKey floor) const {
    uint32_t all = 0;
    span_.for_each_run(first, [&](const Run& run, int i) {
      const uint32_t bits = run.marks(floor);
      marks_.set_run(first + i * Span::kRunsApart, bits);
      all |= bits << i * Run::kKeys;
    });
    return all;
  }

  // Returns how many keys reach `floor`, which may be more than the list holds. They come in no
  // order, and by way of the L2, since registers have no index.
  __device__ int mark_and_list(RadixKey floor, int& length) {
    span_.for_each_step([&](int first) {
      const uint32_t bits = mark_step(first, floor);
      int place = bits ? atomicAdd(&length, __popc(bits)) : 0;
      if (place + __popc(bits) > kMaxListed) return;
      Marks::for_each_bit(bits, [&](uint32_t bit) {
        const int index = first + bit / Run::kKeys * Span::kRunsApart + bit % Run::kKeys;
        cp_async_word(shared_address(list_.radix_keys + place), &span_[index]);
        list_.indices[place++] = index;
      });
    });
    cp_async_wait_all();
    __syncthreads();
    return length;
  }

  template <class Visit>
  __device__ static void for_each_listed(int length, Visit visit) {
#pragma unroll 1
    for (int i = threadIdx.x; i < length; i += kSelectThreads) visit(i);
  }

  Cut<kBlocks>& cut_;
  Span& span_;
  const Marks marks_;
  List& list_;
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
  return uniform(owner);
}

template <int kBlocks>
__global__ void __launch_bounds__(kSelectThreads, kBlocks == 1 ? 2 : 1)
    select(const __grid_constant__ TopKParams p) {
  extern __shared__ int4 select_bytes[];
  // Otherwise the compiler works this address out anew in every phase, from a slow register.
  auto& memory = *static_cast<SelectMemory<kBlocks>*>(
      __cvta_shared_to_generic(uniform(shared_address(select_bytes))));
  pdl_launch_dependents();
  Cut<kBlocks> cut(memory.cut);
  if (threadIdx.x < 3) memory.list.lengths[threadIdx.x] = 0;
  const int row = blockIdx.x, rank = kBlocks > 1 ? cluster_rank() : 0;
  const Owner owner = find_owner(p, row, memory.owner);
  const int share = round_up(ceil_div(owner.visible, kBlocks), 64), first = rank * share;
  const int length = max(min(share, owner.visible - first), 0);
  const int wanted = min(p.top_k, owner.visible);
  const int64_t start = int64_t{p.pitch} * row + first;
  const auto store = [&](int place, int value) {
    p.indices.data[(p.first_token + row) * p.indices.strides[0] + place * p.indices.strides[1]] =
        value;
  };
  if constexpr (kBlocks > 1) cluster_wait();
  pdl_wait();

  int chosen = 0;
  if (wanted) {
    const RadixKey* const radix_keys = p.radix_keys + start;
    RadixKey floor = kNoKey;
    if constexpr (kBlocks == 1) {
      if (length > Span::kStepKeys) {
        Span::prefetch(radix_keys, length);
        floor = guess_floor(cut, radix_keys, length, wanted);
      }
    }
    Span span(radix_keys, length);
    // For the block that will take this one's place, whose row is likely to be about as long.
    const int ahead = 2 * p.num_sms;
    if (kBlocks == 1 && span.is_held() && row + ahead < p.rows)
      Span::prefetch(radix_keys + int64_t{p.pitch} * ahead, length);
    Selection<kBlocks> selection(cut, span, {memory.marks, p.marks + start / 16, length},
                                 memory.list);
    selection.mark(wanted, floor);
    selection.write(wanted, [&](int place, int index) {
      const uint32_t key = first + min(index, length - 1);  // more only if sequences overlap
      store(place, p.return_slots
                       ? read_index(p.table, owner.sequence, key / p.page) * p.page + key % p.page
                       : key);
    });
    chosen = min(cut.bin().above.all + cut.bin().within.all, wanted);
  }
#pragma unroll 1
  for (int place = chosen + rank * kSelectThreads + threadIdx.x; place < p.top_k;
       place += kBlocks * kSelectThreads)
    store(place, -1);
}

// Blocks start as the scoring leaves each SM, and would crowd onto the first to come free. So a
// launch that the SMs hold all at once asks for too much shared memory to share one.
template <int kBlocks>
Kernel<TopKParams> configure_select(const TopKParams& p, int cluster) {
  if constexpr (kBlocks > 1) {
    if (cluster < kBlocks) return configure_select<kBlocks / 2>(p, cluster);
  }
  constexpr int kOverHalf = 116 << 10;
  const int bytes = p.rows * kBlocks <= p.num_sms ? kOverHalf : sizeof(SelectMemory<kBlocks>);
  return {select<kBlocks>, {p.rows, kSelectThreads, bytes, 1, kBlocks}};
}

}  // namespace topk

Kernel<TopKParams> select_kernel(const TopKParams& p, int cluster) {
  return topk::configure_select<16>(p, cluster);
}

}  // namespace tilewright::indexer
