// The one thread that fills a block's rings.
#pragma once

#include "csrc/common/cuda/tma.cuh"
#include "csrc/indexer/cuda/ring.cuh"
#include "csrc/indexer/cuda/schedule.cuh"

namespace tilewright::indexer {

__device__ __forceinline__ void load_key_units(const ProjectParams& p, KeyRing& ring) {
  const int bytes = (p.plan.key_rows + p.sizes.key_columns) * Panel::kRowBytes;
  KeyRing::Cursor at;
  for (int index = blockIdx.x; index < KeyUnit::count(p); index += gridDim.x) {
    const KeyUnit unit(p, index);
    const int end = unit.end_run * kRunDepth;
    for (int depth = unit.first_run * kRunDepth; depth < end; depth += kKeyStageDepth) {
      if (at.lap) ring.emptied[at.stage].wait(at.lap - 1);
      Barrier& filled = ring.filled[at.stage];
      filled.arrive_expecting(bytes);
      copy_panel(at.tokens(), p.x, MatrixCorner{0, unit.tile.first_token, depth}, filled);
      copy_panel(at.weights(), p.key_weights, MatrixCorner{0, 0, depth}, filled);
      at.advance();
    }
  }
}

class QueryLoader {
 public:
  __device__ QueryLoader(const ProjectParams& p, Shared& shared)
      : p_(p), shared_(shared), schedule_(p) {}

  __device__ void run() {
    const int rows = p_.plan.query_rows;
    for (int n = 0; schedule_.has(n); ++n) {
      const QueryUnit unit = schedule_[n];
      const int token = unit.tile.first_token;
      for (int step = 0; step < query_steps(p_); ++step, at_.advance()) {
        const int depth = step * Panel::kRowBytes;
        Barrier& filled = claim_stage(rows + kHeadDim);
        copy_panel(at_.weights(), p_.query_weights, MatrixCorner{0, unit.head * kHeadDim, depth},
                   filled);
        share(step, at_.tokens(), p_.q_norm, {0, token, depth}, filled);
      }
      Barrier& filled = claim_stage(2 * rows);
      share(0, at_.tokens(), p_.cos, {0, token, 0}, filled);
      share(1, at_.weights(), p_.sin, {0, token, 0}, filled);
      at_.advance();
      if (n == 0 && p_.mixes) load_hadamard();
    }
  }

 private:
  __device__ Barrier& claim_stage(int rows) {
    shared_.queries.emptied[at_.stage].wait(at_.lap);
    Barrier& filled = shared_.queries.filled[at_.stage];
    filled.arrive_expecting(rows * Panel::kRowBytes);
    return filled;
  }

  // The blocks of a cluster take turns to bring what both need.
  __device__ void share(int turn, Panel target, const CUtensorMap& map, MatrixCorner corner,
                        Barrier& filled) const {
    if (p_.plan.cluster == 1) {
      copy_panel(target, map, corner, filled);
    } else if ((turn ^ blockIdx.x) % 2 == 0) {
      broadcast_panel(target, map, corner, filled, 0b11);
    }
  }

  __device__ void load_hadamard() const {
    shared_.hadamard_landed.arrive_expecting(2 * kHeadDim * Panel::kRowBytes);
    for (int half = 0; half < 2; ++half) {
      copy_panel(hadamard_panel(half), p_.hadamard, MatrixCorner{0, 0, half * Panel::kColumns},
                 shared_.hadamard_landed);
    }
  }

  const ProjectParams& p_;
  Shared& shared_;
  const QuerySchedule schedule_;
  QueryRing::Cursor at_;
};

}  // namespace tilewright::indexer
