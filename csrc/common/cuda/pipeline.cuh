// The full/empty pipeline, through which producers pass stages of shared memory to consumers.
//
// A producer waits until a stage is empty, and fills it. A consumer waits until it is full, reads
// it, and arrives on `empty`. Each keeps a state of its own: a stage's index, and the phase, which
// counts the times that it has gone round.
#pragma once

#include "csrc/common/cuda/pipeline_shape.h"
#include "csrc/common/cuda/ptx/barrier.cuh"

namespace tilewright {

// A kernel may use any type that has these two barriers.
struct PipelineStage {
  Mbarrier full, empty;

  // The arrivals that end a phase of each.
  __device__ void init(int producers, int consumers) {
    full.init(producers), empty.init(consumers);
  }
};

// For a count of stages that the compiler knows. It takes one register.
template <int kStages>
struct StaticState {
  uint32_t step = 0;  // of all so far

  __device__ uint32_t index() const { return step % kStages; }
  __device__ uint32_t phase() const { return step / kStages; }
  __device__ void advance(int steps = 1) { step += steps; }
};

// For a producer that fills one stage alone.
class OneStageState {
 public:
  __device__ OneStageState(int index) : index_(index) {}

  __device__ int index() const { return index_; }
  __device__ int phase() const { return phase_; }
  __device__ void advance() { ++phase_; }

 private:
  const int index_;
  int phase_ = 0;
};

// For a `PipelineShape` among the kernel's parameters. It never divides.
class DynamicState {
 public:
  __device__ DynamicState(const PipelineShape& shape) : shape_(shape) {}

  __device__ int index() const { return index_; }
  __device__ int phase() const { return phase_; }
  __device__ int first_row() const { return first_row_; }
  __device__ int steps_left_in_phase() const { return shape_.stages - index_; }

  // By at most the steps that are left in this phase.
  __device__ void advance(int steps = 1) {
    first_row_ += steps * shape_.stage_rows;
    if ((index_ += steps) == shape_.stages) index_ = 0, first_row_ = 0, ++phase_;
  }

  // By any number.
  __device__ void skip(int steps) {
#pragma unroll 1
    for (index_ += steps; index_ >= shape_.stages; index_ -= shape_.stages) ++phase_;
    first_row_ = index_ * shape_.stage_rows;
  }

 private:
  const PipelineShape& shape_;
  int index_ = 0, first_row_ = 0, phase_ = 0;
};

// One producer's or consumer's view of the stages.
template <class State, class Stage = PipelineStage>
class Pipeline : public State {
 public:
  __device__ Pipeline(Stage* stages, State state = {}) : State(state), stages_(stages) {}

  __device__ Stage& stage() const { return stages_[this->index()]; }

  __device__ Pipeline after(int steps) const {
    Pipeline later = *this;
    later.advance(steps);
    return later;
  }

  // Waits until the stage is empty, and returns the barrier on which to count what fills it.
  __device__ Mbarrier& producer_acquire() const {
    if (this->phase()) stage().empty.wait(this->phase() - 1);
    return stage().full;
  }

  __device__ void consumer_wait() const { stage().full.wait(this->phase()); }

 private:
  Stage* stages_;
};

}  // namespace tilewright
