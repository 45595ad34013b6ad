// A warpgroup's MMAs, on 64 rows of each job. A job's epilogue runs during the next job's first
// steps, which go to a part and leave the accumulators alone.
#pragma once

#include "csrc/gemm/cuda/overlap/buffer.cuh"
#include "csrc/gemm/cuda/overlap/factors.cuh"

namespace tilewright::gemm::overlap {

template <class Design, bool kIsShort>
class Consumer {
  static constexpr int kParts = Design::kParts, kStageRows = Design::kStageRows;

 public:
  __device__ Consumer(const typename Design::Params& params, Shared<Design>& shared, int warp)
      : params_(params),
        p_(params.problem),
        steps_(ceil_div(p_.k, kSide)),
        row_(warp * kWarpRows),
        // Stores that all left at once would hold up the loads behind them.
        sends_at_(1 + warp * min(steps_ - 2, kStepsOfSending) / Design::kWarps),
        first_a_(columns_of(uniform(smem_base().below(kSide + warp / 4 * kConsumerRows)))),
        first_b_(columns_of(uniform(smem_base()))),
        buffer_(uniform(
            smem_base().below(Design::kStages * kStageRows + warp * WarpBuffer::kSmemRows))),
        stages_(shared.stages),
        queue_(shared.queue),
        vector_stage_(&shared.vector_stage),
        vectors_(shared.vectors) {}

  __device__ __forceinline__ void run() {
    for (look_ahead(); next_.rows;) {
      const Job job = next_;
      job.rows > row_ - row_ % kConsumerRows ? multiply() : sit_out();
      ended_ = job;
    }
    flush();
    buffer_.wait();
  }

 private:
  static constexpr int kStepsOfSending = 12;

  __device__ __forceinline__ void multiply() {
    if (kIsShort)
      return steps_ == 1 ? turn<1, true>(0) : steps_ == 2 ? turn<2, true>(0) : turn<3, true>(0);
    turn<kTurn, true>(0);
    int step = kTurn;
#pragma unroll 1
    for (; step + kTurn <= steps_; step += kTurn) turn<kTurn>(step);
    if (steps_ - step == 1) turn<1>(step);
    if (steps_ - step == 2) turn<2>(step);
    if (steps_ - step == 3) turn<3>(step);
  }

  __device__ __forceinline__ void sit_out() {
    flush();
#pragma unroll 1
    for (int left = steps_; left > 0; --left, stages_.advance())
      stages_.consumer_wait(), stages_.stage().empty.arrive_as_warp();
    look_ahead();
  }

  // ptxas lets no MMA run on from one turn of a loop into the next. The other warpgroups' steps
  // hide only so much other work, so that is dealt out among the steps. A short job waits for
  // memory instead, so its first step starts all that goes there.
  template <int kSteps, bool kStartsJob = false>
  __device__ __forceinline__ void turn(int first_step) {
    constexpr int kDeliversAt = kIsShort ? 0 : 1;
    PipelineStage* stage = start(0);
    if (kStartsJob) keep(0);
    unrolled<kSteps>([&](int i) {
      if (kParts == 1 && i) stage = start(0);
      PipelineStage* const oldest = stage;
      const bool runs_ahead = kParts == 2 && i + 1 < kSteps;
      if (runs_ahead) stage = start((i + 1) % kParts);
      if (kStartsJob && i == 0) keep(1), acc_ = {};
      if (kStartsJob && i == kDeliversAt) deliver();
      if (kIsShort && i == 0) send();
      const auto factors = factors_.of_step(i);
      const int left = kIsShort ? 0 : steps_ - first_step - kTurn;
      if (i == (kStartsJob ? kDeliversAt : 0)) left > 0 ? factors_.advance(p_, left) : look_ahead();
      if (!kIsShort && first_step + i == sends_at_) send();
      runs_ahead ? warpgroup_wait<1>() : warpgroup_wait();
      oldest->empty.arrive_as_warp();
      parts_[i % kParts].add_to(acc_.values, factors);
    });
  }

  __device__ __forceinline__ PipelineStage* start(int part) {
    PipelineStage* const stage = &stages_.stage();
    const int bytes = stages_.index() * kStageRows * SmemTile::kRowBytes;
    stages_.consumer_wait(), stages_.advance();
    parts_[part].start([&](auto& sums) {
      wgmma_tiles<e4m3>(sums, first_a_.advanced(bytes), first_b_.advanced(bytes), false);
    });
    return stage;
  }

  __device__ __forceinline__ void look_ahead() {
    next_ = take_job(queue_);
    factors_.move_to(p_, next_, row_, kIsShort ? steps_ : kTurn);
  }

  // The epilogue of the job that ended, if the warp had rows in it, goes through these three.
  __device__ __forceinline__ void keep(int half) {
    if (kHasVectors<Design> && half == 0 && ended_.rows) vector_stage_.consumer_wait();
    if (ended_.rows <= row_) return;
    Half values;
    for_each(values,
             [&](float& x, int i, int j) { x = acc_[32 * half + j / 2 * 4 + 2 * i + j % 2]; });
    Design::finish(params_, vectors_, row_, half, values);
    buffer_.fill(half, values, p_.out.type);
  }

  __device__ __forceinline__ void deliver() {
    target_ = {p_.out.batch_stride ? ended_.batch : 0, ended_.row + row_, ended_.column};
    if (ended_.rows > row_)
      buffer_.publish(), is_due_ = !Design::writes_itself(p_, vectors_, row_, target_, buffer_);
    if (kHasVectors<Design> && ended_.rows)
      vector_stage_.stage().empty.arrive(), vector_stage_.advance();
    ended_.rows = 0;
  }

  __device__ __forceinline__ void send() {
    if (is_due_) buffer_.send(params_.maps.out, target_);
    is_due_ = false;
  }

  __device__ __forceinline__ void flush() { keep(0), keep(1), deliver(), send(); }

  const typename Design::Params& params_;
  const typename Design::Problem& p_;
  const int steps_, row_, sends_at_;  // `row_` is the warp's first in a job
  const KMajorDescriptor first_a_, first_b_;
  const WarpBuffer buffer_;
  typename Design::Stages stages_;
  Queue queue_;
  VectorStage vector_stage_;
  const typename Design::Vectors& vectors_;

  Job ended_ = {}, next_;
  Coord3 target_;  // of what the buffer holds
  bool is_due_ = false;

  Accumulator<kSide> acc_ = {};
  Fp8Promotion<kSide> parts_[kParts];
  std::conditional_t<Design::kHasBlockScales, TurnFactors, NoTurnFactors> factors_;
};

}  // namespace tilewright::gemm::overlap
