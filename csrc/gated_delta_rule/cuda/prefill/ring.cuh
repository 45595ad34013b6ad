// The shared memory through which chunks pass from the loaders to the solvers to the state.
//
// The block's n-th chunk uses stage n % 4 and solver n % 2. A stage goes round three barriers:
//
//   landed     its loader has brought q and k, and written `chunk`, `decay` and `beta`;
//              v follows on `values_landed`, once the last outputs have made room for it
//   solved     a solver has written the factors, and W and P into its own panels
//   drained    the state is done with all that, and has left the outputs where v was
#pragma once

#include "csrc/common/cuda/wgmma.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/unit.cuh"

namespace tilewright::gated_delta_rule::prefill {

constexpr int kStages = 4;
constexpr int kSolvers = 2;
constexpr int kBlocks = kChunk / 16;  // along each side of a 64 x 64 matrix

#ifdef TW_TRACE
__device__ long long trace[64][16];
#define MARK(n, i) if (blockIdx.x == 0 && (n) < 64 && threadIdx.x % 128 == 0) trace[n][i] = clock64();
#else
#define MARK(n, i)
#endif

// A value for each token, ordered so that a lane's four columns of a block are one vector.
class PerToken {
 public:
  __device__ float& operator[](int token) {
    return values_[token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2];
  }

  // Those of the columns of a `Fragment`.
  struct Columns {
    float4 values;
    __device__ float2 of_pair(int i) const { return i < 2 ? float2{values.x, values.y} : float2{values.z, values.w}; }
  };

  __device__ Columns of_block(int block) const {
    return {reinterpret_cast<const float4*>(values_)[4 * block + lane_part()]};
  }

 private:
  alignas(16) float values_[kChunk];
};

struct alignas(8) Chunk {
  int tokens;
  bool is_last, has_values;
  bool is_end;  // no chunk, and none follows
};

// With G the running sum of the log decay, and n and m the factors that normalise k and scale q:
struct Stage {
  Barrier landed, values_landed, solved, drained;
  Chunk chunk;
  StateRoute route;
  PerToken decay, beta;  // G in base 2, and beta
  PerToken key_decay;    // G - log n, in base 2
  PerToken key_gain;     // -beta n
  PerToken query_gain;   // m
  PerToken key_reads;    // -exp(G) n
  PerToken query_reads;  // exp(G) m
  PerToken key_writes;   // exp(G of the last token - G) n
  float chunk_decay;     // exp(G of the last token)
};

// Each half of k lies just above that half of q, so that one product can read both.
struct StagePanels {
  static constexpr int kCount = 5;
  Panel first;

  __device__ explicit StagePanels(int stage) : first(first_panel().below(stage * kCount * kChunk)) {}
  __device__ Panel k(int half) const { return first.below(2 * half * kChunk); }
  __device__ Panel q(int half) const { return k(half).below(kChunk); }
  __device__ Panel v() const { return first.below(4 * kChunk); }
};

struct SolverPanels {
  static constexpr int kCount = 3;
  Panel first;

  __device__ explicit SolverPanels(int solver)
      : first(first_panel().below((kStages * StagePanels::kCount + solver * kCount) * kChunk)) {}
  __device__ Panel w() const { return first; }
  __device__ Panel p() const { return first.below(kChunk); }
  __device__ Panel scratch() const { return first.below(2 * kChunk); }
};

constexpr int kPanelBytes = kChunk * Panel::kRowBytes;
constexpr int kSharedBytes =
    (kStages * StagePanels::kCount + kSolvers * SolverPanels::kCount) * kPanelBytes + Panel::kAlignment;

// The same in every lane, in a way that the compiler can see.
__device__ __forceinline__ int warp_in_group() { return __shfl_sync(kAllLanes, warp_index() % 4, 0); }

__device__ __forceinline__ float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace tilewright::gated_delta_rule::prefill
