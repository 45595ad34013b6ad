// A warp's operands, on their way through a ring in shared memory that is the warp's alone.
//
// First come its steps of A and x, and straight after them its steps of B and y, slice by slice. So
// the ring stays full while the warps add up their sums. A slot holds a step: for each span, its
// weights and then its pairs' rows, in the order in which the lanes will read them. What does not
// exist is zeros.
//
// The rows of A, like those of B, are dealt to the MMAs so that each lane ends up with consecutive
// ones: a quarter of a group of ranks, or a vector of y.
#pragma once

#include "csrc/common/cuda/ptx/tma.cuh"
#include "csrc/lora/cuda/moe/tile.cuh"

namespace tilewright::lora::moe {

// How a warp copies eight rows of one span or two, of which each lane will read its `lane_row`.
//
// Two spans are a cache line, which the L2 is asked for in one piece. So the first copy takes the
// even rows and the second the odd ones. The second span has them swapped, to lie in other banks.
template <int kSpans>
struct Copies {
  __device__ static int row(int copy) { return lane_row() / kSpans * kSpans + copy; }
  __device__ static int column() { return threadIdx.x % (4 * kSpans) * 8; }

  // Where the lane's vector goes, if the spans lie `pitch` bytes apart.
  __device__ static int target(int copy, int pitch) {
    return lane_row() % kSpans * pitch + (lane_index() ^ 4 * copy) * 16;
  }
  __device__ static int place(int span) { return lane_index() ^ 4 * (span % kSpans); }
};

template <class C>
class Stream {
  static constexpr int kVectors = C::kGroup / 8;  // in a group of ranks
  static constexpr int kGroupsAtOnce = C::kRanks >= 64 ? 2 : 1;
  using OfRows = Copies<C::kSpans>;
  using OfB = Copies<kGroupsAtOnce>;

 public:
  // A `lone` tile is the only one of its group.
  __device__ Stream(const Tile<C>& tile, Shared<C>& shared, bool lone)
      : tile_(tile), ring_(shared.rings[warp_index()]), k_(tile.k_turns.first()) {
    unrolled<C::kSlices>([&](int s) {
      column_[s] = tile.column_turns.first();
      a_row_[s] = uniform(tile.slice(s).a.row), b_row_[s] = uniform(tile.slice(s).b.row);
      a_[s] = advanced(tile.a(s) + OfRows::column(), a_rank(), 2 * a_row_[s]);
      b_[s] = advanced(tile.b(s) + b_rank(), b_column(), 2 * b_row_[s]);
    });
    const Slice& slice = tile.slice(0);
    a_policy_ = uniform(l2_policy(lone && slice.a.expert));
    b_policy_ = uniform(l2_policy(lone && slice.b.expert));
    unrolled<C::kPairOctets * C::kSpans>([&](int i) {
      const uint32_t own = tile.pair(i / C::kSpans);
      const uint32_t pair =
          C::kSpans == 1 ? own : __shfl_sync(kAllLanes, own, 4 * OfRows::row(i % C::kSpans));
      x_[i] = tile.row(tile.p.x, pair, OfRows::column());
      y_[i] = tile.row(tile.p.y, pair, slice.offset + OfRows::column());
      served_ |= (pair < tile.p.pairs) << i;
    });
    served_ = unhoisted(served_);
  }

  __device__ void start() {
#pragma unroll 1
    for (int slot = 0; slot < C::kSlots; ++slot) refill();
  }

  // For the oldest slot, which the next three read.
  __device__ void wait() const {
    cp_async_wait<C::kSlots - 1>();
    __syncwarp();
  }

  __device__ Packed<8> a(int span, int octet) const {
    return read<8>(span, octet * kWarpSize + OfRows::place(span));
  }
  __device__ Packed<C::kGroup / 4> b(int span, int group, int mma) const {
    return read<C::kGroup / 4>(span, (4 * group + mma) * kWarpSize + OfB::place(group));
  }
  __device__ Packed<8> rows(int span, int octet) const { return a(span, C::kWeightOctets + octet); }

  // Gives the oldest slot to the next step that has none.
  template <bool kMayShrink = true>
  __device__ void refill() {
    __syncwarp();
    if (kMayShrink && k_ < tile_.p.k) {
      request_a_and_x();
      k_ += tile_.k_turns.stride();
    } else if (column_[0] < tile_.columns[0]) {
      request_b_and_y(0);
    } else if (constexpr int kLast = C::kSlices - 1; column_[kLast] < tile_.columns[kLast]) {
      request_b_and_y(kLast);
    }
    cp_async_commit();
    slot_ = slot_ + C::kSlotBytes == C::kRingBytes ? 0 : slot_ + C::kSlotBytes;
  }

  // Writes the lane's vectors of an octet of y, in the step that starts at `column` of slice `s`.
  __device__ void store(int s, int octet, int column, const Packed<8> (&values)[C::kSpans]) const {
    const int own = lane_row() % C::kSpans, first = octet * C::kSpans;
    uint16_t* row = advanced(own ? y_[first + C::kSpans - 1] : y_[first],
                             place_in_y(s, column) - own * kSpan, 2);
    const int left = served_ >> own >> first & 1 ? tile_.columns[s] - lane_part() * 8 - column : 0;
    unrolled<C::kSpans>(
        [&](int span) { store_vector(row + span * kSpan, values[span], span * kSpan < left); });
  }

 private:
  // Which of `count` rows is row `row` of the operand of MMA number `mma`.
  __device__ static int dealt_row(int count, int mma, int row) {
    return row / 2 * (count / 4) + 2 * mma + row % 2;
  }

  __device__ int place_in_y(int s, int column) const { return s * tile_.slice(0).columns + column; }

  // Where the first vector that the lane copies lies in a step.
  __device__ static int a_rank() { return dealt_row(C::kGroup, 0, OfRows::row(0)); }
  __device__ static int b_rank() { return OfB::column() % (kGroupsAtOnce * C::kGroup); }
  __device__ static int b_column() {
    const uint32_t row = C::kGroup == 16 ? lane_index() / 2 : OfB::row(0);
    return dealt_row(kSpan, row / 8, row % 8);
  }

  // Weights that no other block will read should not push anything out of the L2.
  __device__ static uint64_t l2_policy(bool is_last_use) {
    const uint64_t first = evict_first(), normal = evict_normally();
    return is_last_use ? first : normal;
  }

  template <int kCount>
  __device__ Packed<kCount> read(int span, int index) const {
    return reinterpret_cast<const Packed<kCount>*>(ring_ + slot_ + span * C::kSpanBytes)[index];
  }

  // Not `cp_async`, whose hint of 256 bytes slows the L2 here.
  __device__ void copy(int place, const uint16_t* source, bool exists, uint64_t policy) const {
    const uint32_t target = shared_address(ring_) + slot_ + place;
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;"
                 :
                 : "r"(target), "l"(source), "r"(exists ? 16 : 0), "l"(policy)
                 : "memory");
  }

  __device__ void request_a_and_x() const {
    const bool exists = k_ < tile_.p.k - OfRows::column();
    unrolled<C::kSlices>([&](int s) { request_a(s, exists); });
    request_rows(x_, k_, exists && tile_.reads_x());
  }

  __device__ void request_a(int s, bool exists) const {
    const uint16_t* a = advanced(a_[s], k_, 2);
    unrolled<C::kRankOctets * C::kSpans>([&](int i) {
      const int octet = i / C::kSpans, half = i % C::kSpans;
      const int rank = octet / kVectors * C::kGroup + octet % kVectors * 2 + half;
      copy((s * C::kRankOctets + octet) * kOctetBytes + OfRows::target(half, C::kSpanBytes),
           i ? advanced(a, a_row_[s], 2 * rank) : a, exists && rank < tile_.ranks[s] - a_rank(),
           a_policy_);
    });
  }

  __device__ void request_b_and_y(int s) {
    const int first = column_[s], columns = tile_.columns[s];
    const uint16_t* b = advanced(b_[s], first, 2 * b_row_[s]);
    unrolled<C::kSpans * kVectors * kGroupsAtOnce>([&](int i) {
      const int half = i % kGroupsAtOnce, vector = i / kGroupsAtOnce % kVectors;
      const int span = i / kGroupsAtOnce / kVectors;
      const int column = span * kSpan + vector * 8 / kVectors + half;
      const uint16_t* row = i ? advanced(b, b_row_[s], 2 * column) : b;
      // A lane's columns in a span lie among the same eight.
      const bool exists = span * kSpan < columns - b_column() - first;
      const int place = span * C::kSpanBytes + OfB::target(half, kVectors * kOctetBytes);
#pragma unroll
      for (int rank = 0; rank < C::kRanks; rank += kGroupsAtOnce * C::kGroup) {
        copy(place + (rank / 8 + vector) * kOctetBytes, row + rank,
             exists && rank < tile_.ranks[s] - b_rank(), b_policy_);
      }
    });
    request_rows(y_, place_in_y(s, first),
                 tile_.p.accumulate && first < columns - OfRows::column());
    column_[s] += tile_.column_turns.stride();
  }

  template <class Rows>
  __device__ void request_rows(const Rows& rows, int first, bool wanted) const {
    unrolled<C::kPairOctets * C::kSpans>([&](int i) {
      const int octet = C::kWeightOctets + i / C::kSpans;
      copy(octet * kOctetBytes + OfRows::target(i % C::kSpans, C::kSpanBytes),
           advanced(rows[i], first, 2), wanted && served_ >> i & 1, l2_policy(false));
    });
  }

  const Tile<C>& tile_;
  char* const ring_;
  int slot_ = 0;                // the oldest, in bytes
  int k_, column_[C::kSlices];  // of the next step to be requested
  int a_row_[C::kSlices], b_row_[C::kSlices];
  const uint16_t *a_[C::kSlices], *b_[C::kSlices];
  uint64_t a_policy_, b_policy_;
  // For each copy of the pairs' rows.
  const uint16_t* x_[C::kPairOctets * C::kSpans];
  uint16_t* y_[C::kPairOctets * C::kSpans];
  int served_ = 0;  // a bit each
};

}  // namespace tilewright::lora::moe
