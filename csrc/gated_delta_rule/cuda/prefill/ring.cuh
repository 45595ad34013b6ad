// The shared memory through which chunks pass from the loaders to the solver to the state.
//
// The blocks of a cluster go through the same chunks, and the n-th uses stage n % 4 in all. It is
// solved in the helper, or with none in block n % 2, which sends the solution to the others. A
// stage's barriers, in order:
//
//   landed     its loader has brought q and k, and written `chunk`, `route` and the gates
//   normed     the gates have the norms of q and k, if they need any; only where it is solved
//   ready      v is there too, and so is the solution: W, P and the factors
//   drained    this block's state is done with all that, and has left the outputs where v was
//   released   both blocks' states are, so the solution's panels are free; only where it was solved
//
// A state that the copy engine can move travels where q and k do. It arrives as a chunk of no
// tokens, and leaves from the stage of its unit's last chunk.
//
// compute-sanitizer's racecheck follows no chain of barriers. So every thread arrives for itself,
// and a writer also waits for its readers directly where another barrier already implies them.
#pragma once

#include "csrc/common/cuda/wgmma.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/unit.cuh"

namespace tilewright::gated_delta_rule::prefill {

constexpr int kStages = 4;
constexpr int kBlocks = kChunk / 16;  // along each side of a 64 x 64 matrix

// A value for each token, ordered so that a lane's four columns of a block are one vector.
class PerToken {
 public:
  __device__ float& operator[](int token) {
    return values_[token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2];
  }

  // Those of the columns of a `Fragment`.
  struct Columns {
    float4 values;
    __device__ float2 of_pair(int i) const {
      return i < 2 ? float2{values.x, values.y} : float2{values.z, values.w};
    }
  };

  __device__ Columns of_block(int block) const {
    return {reinterpret_cast<const float4*>(values_)[4 * block + lane_part()]};
  }

 private:
  alignas(16) float values_[kChunk];
};

struct alignas(8) Chunk {
  int tokens;
  bool is_last;
  bool is_end;  // no chunk, and none follows
};

// With G the running sum of the log decay, and n and m the factors that normalise k and scale q:
struct StateFactors {
  PerToken key_reads;    // -exp(G) n
  PerToken query_reads;  // exp(G) m
  PerToken key_writes;   // exp(G of the last token - G) n
  float chunk_decay;     // exp(G of the last token)
};

struct Stage {
  Barrier landed, normed, ready, drained, released;
  Barrier tail_landed;  // a short chunk, which its loader pads before anyone else sees it
  Chunk chunk;
  StateRoute route;
  PerToken decay, beta;  // G in base 2, and beta
  PerToken key_decay;    // G - log n, in base 2
  PerToken key_norm;     // n
  PerToken key_gain;     // -beta n
  PerToken query_gain;   // m
  StateFactors factors;
};

// Each half of k lies just above that half of q, so that one product can read both.
struct StagePanels {
  static constexpr int kCount = 5;
  Panel first;

  __device__ explicit StagePanels(int stage)
      : first(first_panel().below(stage * kCount * kChunk)) {}
  __device__ Panel k(int half) const { return first.below(2 * half * kChunk); }
  __device__ Panel q(int half) const { return k(half).below(kChunk); }
  __device__ Panel state(int quarter) const { return first.below(quarter * kChunk); }
  __device__ Panel v() const { return first.below(4 * kChunk); }
};

struct SolutionPanels {
  static constexpr int kCount = 2;
  Panel first;

  __device__ explicit SolutionPanels(int place)
      : first(first_panel().below((kStages * StagePanels::kCount + place * kCount) * kChunk)) {}
  __device__ Panel w() const { return first; }
  __device__ Panel p() const { return first.below(kChunk); }
};

constexpr int kMostSolutions = 3;
constexpr int kSolutionPanels = kMostSolutions * SolutionPanels::kCount;
constexpr int kPanelBytes = kChunk * Panel::kRowBytes;
constexpr int kSharedBytes =
    (kStages * StagePanels::kCount + kSolutionPanels) * kPanelBytes + Panel::kAlignment;

// How the blocks of a cluster share the solving.
template <bool kHasHelper>
struct Team {
  // Chunks take the places for solutions in turn. A helper sends twice as much, so it needs a lead.
  static constexpr int kSolutions = kHasHelper ? kMostSolutions : kPair;

  __device__ static bool is_helper() { return kHasHelper && own_block() == kPair; }
  __device__ static int solver_of(uint32_t n) { return kHasHelper ? kPair : n % kPair; }
  __device__ static bool is_solved_here(uint32_t n) { return solver_of(n) == own_block(); }
  __device__ static SolutionPanels solution(uint32_t n) { return SolutionPanels(n % kSolutions); }

  // Where a chunk's system is inverted: a helper has no v, and a pair has no third solution.
  __device__ static Panel scratch(uint32_t n) {
    return kHasHelper ? StagePanels(n % kStages).v() : SolutionPanels(kPair).w();
  }
};

// A block that finds outputs has one state, and needs W and P. One that finds a map has two
// states, and needs W alone.
template <bool kOutputs>
constexpr int kStates = kOutputs ? 1 : 2;
template <bool kOutputs>
constexpr int kSolutionParts = kOutputs ? 2 : 1;

__device__ __forceinline__ float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace tilewright::gated_delta_rule::prefill
