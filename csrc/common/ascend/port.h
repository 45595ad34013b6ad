// A vector core's way to and from global memory.
//
// Only the port's own slots, two for each direction, are ever touched by the loading and the
// storing pipe. A kernel's tiles thus belong to the vector unit alone and need no flags, while the
// next load and the last store overlap its arithmetic. The copy to or from a slot also converts the
// dtype.
#pragma once

#include "csrc/common/ascend/vector.h"

namespace tilewright::ascend {

template <class T, int kRows, int kColumns>
TILEWRIGHT_AICORE void load(Vec<T, kRows, kColumns> to, Matrix<T> from) {
  auto tile = to.tile();
  auto source = global(from, to.rows, to.columns);
  pto::TLOAD(tile, source);
  TILEWRIGHT_MONITOR(load(PIPE_MTE2, tile, source));
}

template <class T, int kRows, int kColumns>
TILEWRIGHT_AICORE void store(Matrix<T> to, Vec<T, kRows, kColumns> from) {
  auto tile = from.tile();
  auto destination = global(to, from.rows, from.columns);
  pto::TSTORE(destination, tile);
  TILEWRIGHT_MONITOR(store(PIPE_MTE3, destination, tile));
}

// Lies at the start of the unified buffer.
template <int kSlotBytes>
class Port {
  using Incoming = Slots<Unified, 0, kSlotBytes, 2>;
  using Outgoing = Slots<Unified, Incoming::kEnd, kSlotBytes, 2>;

 public:
  static constexpr int kEnd = Outgoing::kEnd;

  template <class T, class Stored, int kRows, int kColumns>
  TILEWRIGHT_AICORE void read(Vec<T, kRows, kColumns> to, Matrix<Stored> from) {
    const auto slot = like<Stored>(to, Incoming::offset(incoming_.acquire()));
    load(slot, from);
    incoming_.hand_over();
    convert(to, slot);
    incoming_.release();
  }

  template <class T, class Stored, int kRows, int kColumns>
  TILEWRIGHT_AICORE void write(Matrix<Stored> to, Vec<T, kRows, kColumns> from) {
    store(to, begin_write<Stored>(from));
    end_write();
  }

  // For rows that go to different places: `store` them from the result, and then `end_write`.
  template <class Stored, class T, int kRows, int kColumns>
  TILEWRIGHT_AICORE Vec<Stored, kRows, kColumns> begin_write(Vec<T, kRows, kColumns> from) {
    const auto slot = like<Stored>(from, Outgoing::offset(outgoing_.acquire()));
    convert(slot, from);
    outgoing_.hand_over();
    return slot;
  }

  TILEWRIGHT_AICORE void end_write() { outgoing_.release(); }

 private:
  template <class Stored, class T, int kRows, int kColumns>
  TILEWRIGHT_AICORE static Vec<Stored, kRows, kColumns> like(Vec<T, kRows, kColumns> other,
                                                             int offset) {
    static_assert(Vec<Stored, kRows, kColumns>::kBytes <= kSlotBytes, "a tile overflows its slot");
    return {offset, other.rows, other.columns};
  }

  // PTO's own instructions use event 0.
  DoubleBuffer<PIPE_MTE2, PIPE_V, 2> incoming_;
  DoubleBuffer<PIPE_V, PIPE_MTE3, 2> outgoing_;
};

}  // namespace tilewright::ascend
