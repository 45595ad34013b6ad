// Order between the pipes of a core, and between the cores of a block.
//
// The scalar unit only queues instructions: each pipe works through its own queue, and overlaps
// even its own instructions unless a barrier parts them. MTE2 loads, MTE1 moves from L1 to L0,
// M multiplies, FIX stores the cube's results, V is the vector unit, and MTE3 stores its results.
#pragma once

#include "csrc/common/ascend/target.h"

namespace tilewright::ascend {

constexpr int kEvents = 8;  // for each pair of pipes

template <pipe_t kFrom, pipe_t kTo>
TILEWRIGHT_AICORE void set(int event) {
  set_flag(kFrom, kTo, static_cast<event_t>(event));
  TILEWRIGHT_MONITOR(set(kFrom, kTo, event));
}

template <pipe_t kFrom, pipe_t kTo>
TILEWRIGHT_AICORE void wait(int event) {
  wait_flag(kFrom, kTo, static_cast<event_t>(event));
  TILEWRIGHT_MONITOR(wait(kFrom, kTo, event));
}

template <pipe_t kPipe>
TILEWRIGHT_AICORE void barrier() {
  pipe_barrier(kPipe);
  TILEWRIGHT_MONITOR(barrier(kPipe));
}

// Two slots, of which one pipe fills one while another pipe reads the other. Each turn is
// `acquire`, the writes, `hand_over`, the reads, `release`.
template <pipe_t kWriter, pipe_t kReader, int kFirstEvent = 0>
class DoubleBuffer {
  static_assert(kFirstEvent >= 0 && kFirstEvent + 2 <= kEvents, "an event id is out of range");

 public:
  TILEWRIGHT_AICORE DoubleBuffer() {
    for (int slot = 0; slot < 2; ++slot) set<kReader, kWriter>(kFirstEvent + slot);
  }
  // A flag that stays set would mislead the next kernel.
  TILEWRIGHT_AICORE ~DoubleBuffer() {
    for (int slot = 0; slot < 2; ++slot) wait<kReader, kWriter>(kFirstEvent + slot);
  }
  DoubleBuffer(const DoubleBuffer&) = delete;

  TILEWRIGHT_AICORE int slot() const { return slot_; }

  TILEWRIGHT_AICORE int acquire() {
    wait<kReader, kWriter>(kFirstEvent + slot_);
    return slot_;
  }

  TILEWRIGHT_AICORE void hand_over() {
    set<kWriter, kReader>(kFirstEvent + slot_);
    wait<kWriter, kReader>(kFirstEvent + slot_);
  }

  TILEWRIGHT_AICORE void release() {
    set<kReader, kWriter>(kFirstEvent + slot_);
    slot_ ^= 1;
  }

 private:
  int slot_ = 0;
};

// Passes what one side of a block has stored to the other side. The cube's `send` reaches both
// vector cores, and its `receive` waits for both.
template <int kFlag, pipe_t kStoringPipe>
struct Signal {
  static_assert(kFlag >= 0 && kFlag < 8, "a signal's flag is out of range");

  TILEWRIGHT_AICORE static void send() {
#if defined(__CPU_SIM)
    TILEWRIGHT_MONITOR(send(kStoringPipe, kFlag));
#else
    constexpr uint16_t kWithinBlock = 2;
    ffts_cross_core_sync(kStoringPipe, pto::getFFTSMsg(kWithinBlock, kFlag));
#endif
  }

  TILEWRIGHT_AICORE static void receive() {
#if defined(__CPU_SIM)
    TILEWRIGHT_MONITOR(receive(kFlag));
#else
    wait_flag_dev(kFlag);
#endif
  }
};

template <int kFlag>
using FromCube = Signal<kFlag, PIPE_FIX>;
template <int kFlag>
using FromVectors = Signal<kFlag, PIPE_MTE3>;

}  // namespace tilewright::ascend
