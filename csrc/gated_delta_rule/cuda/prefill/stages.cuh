// The shared memory through which chunks pass from the producers to the solver to the state.
//
// The blocks of a cluster go through the same chunks, and the n-th uses stage n % 4 in all. It is
// solved in the helper, or with none in block n % 2, which sends the solution to the others. A
// stage's barriers, in order:
//
//   full       its producer has brought q and k, and written `chunk`, `route` and the gates
//   normed     the gates have the norms of q and k, if they need any; only where it is solved
//   ready      v is there too, and so is the solution: W, P and the factors
//   empty      this block's state is done with all that, and has left the outputs where v was
//   released   both blocks' states are, so the solution's tiles are free; only where it is solved
//
// Where outputs are normed, block n % 2 then takes both halves of the outputs:
//
//   outputs_full    both producers have seen `empty`, and written `outputs`; only in that block
//   outputs_empty   the norm has read them
//
// A state that TMA can move travels where q and k do. It arrives as a chunk of no tokens, and
// leaves from the stage of its unit's last chunk.
//
// compute-sanitizer's racecheck follows no chain of barriers. So every thread arrives for itself,
// and a writer also waits for its readers directly where another barrier already implies them.
#pragma once

#include "csrc/common/cuda/pipeline.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/factors.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/gated_norm.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/unit.cuh"

namespace tilewright::gated_delta_rule::prefill {

constexpr int kStages = 4;

// bf16 has the range of fp32. For fp16, see range.cuh.
template <class T>
constexpr bool kIsScaled = std::is_same_v<T, fp16>;

struct alignas(8) Chunk {
  int tokens;
  bool is_last;
  bool is_end;  // no chunk, and none follows
};

// G is the running sum of the log decay, and n the factor that normalises k. A token writes to the
// state along u k, and reads its output along m q. In bf16, u is n times the balance of gates.cuh,
// and m normalises and scales q. In fp16, u and m are the powers of two of range.cuh.
struct StateFactors {
  PerToken key_reads;    // -exp(G) n
  PerToken query_reads;  // exp(G) m
  PerToken key_writes;   // exp(G of the last token - G) u, less any factor that goes into k itself
  float chunk_decay;     // exp(G of the last token)
};

// Only for fp16.
struct RangeFactors {
  PerToken write_gains;    // beta n / u
  PerToken lasting_gains;  // the same, decayed to the last token
  PerToken output_gains;   // what normalises and scales q, over m
  PerToken key_scales;     // 1, or u if it must go into k itself
};

// In base 2, the u that the update's operand has room for.
constexpr int kSmallestKeyUnit = -8, kLargestKeyUnit = 4;

struct Stage {
  Mbarrier full, normed, ready, empty, released;
  Mbarrier tail_full;  // a short chunk, which its producer pads before anyone else sees it
  Mbarrier outputs_full, outputs_empty;
  Chunk chunk;
  StateRoute route;
  OutputRows outputs;
  PerToken decay;        // G, in base 2
  PerToken beta;         // beta n / u
  PerToken key_decay;    // G - log u, in base 2
  PerToken key_norm;     // n
  PerToken key_unit;     // u / n in bf16, and u in fp16
  PerToken key_gain;     // -beta n^2 / u
  PerToken query_gain;   // m
  PerToken output_gain;  // as in `range`
  StateFactors factors;
  RangeFactors range;
};

// A consumer's view. Its `step` numbers the chunks.
using Chunks = Pipeline<StaticState<kStages>, Stage>;

// What goes to the other blocks in one copy.
template <class T>
constexpr int kFactorBytes = sizeof(StateFactors) + kIsScaled<T> * sizeof(RangeFactors);
static_assert(offsetof(Stage, range) == offsetof(Stage, factors) + sizeof(StateFactors));

// Each half of k lies just above that half of q, so that one MMA can read both.
struct StageTiles {
  static constexpr int kCount = 5;
  SmemTile first;

  __device__ explicit StageTiles(int stage) : first(smem_base().below(stage * kCount * kChunk)) {}
  __device__ SmemTile k(int half) const { return first.below(2 * half * kChunk); }
  __device__ SmemTile q(int half) const { return k(half).below(kChunk); }
  __device__ SmemTile state(int quarter) const { return first.below(quarter * kChunk); }
  __device__ SmemTile v() const { return first.below(4 * kChunk); }
};

struct SolutionTiles {
  static constexpr int kCount = 2;
  SmemTile first;

  __device__ explicit SolutionTiles(int place)
      : first(smem_base().below((kStages * StageTiles::kCount + place * kCount) * kChunk)) {}
  __device__ SmemTile w() const { return first; }
  __device__ SmemTile p() const { return first.below(kChunk); }
};

constexpr int kMaxSolutions = 3;
constexpr int kSolutionTiles = kMaxSolutions * SolutionTiles::kCount;
constexpr int kTileBytes = kChunk * SmemTile::kRowBytes;
constexpr int kSharedBytes =
    (kStages * StageTiles::kCount + kSolutionTiles) * kTileBytes + SmemTile::kAlignment;

// One of a pair that has no helper, one of a pair that has, or that helper.
enum class Block { kUnhelped, kHelped, kHelper };

// How the blocks of a cluster share the solving.
template <Block kBlock>
struct Cluster {
  static constexpr bool kHasHelper = kBlock != Block::kUnhelped;

  // Chunks take the places for solutions in turn. A helper sends twice as much, so it needs a lead.
  static constexpr int kSolutions = kHasHelper ? kMaxSolutions : kPair;

  __device__ static bool is_helper() { return kBlock == Block::kHelper; }
  __device__ static int solver_of(uint32_t n) { return kHasHelper ? kPair : n % kPair; }
  __device__ static bool is_solved_here(uint32_t n) {
    return kHasHelper ? is_helper() : solver_of(n) == own_block();
  }
  __device__ static SolutionTiles solution(uint32_t n) { return SolutionTiles(n % kSolutions); }

  // Where a chunk's system is inverted: a helper has no v, and a pair has no third solution.
  __device__ static SmemTile scratch(uint32_t n) {
    return kHasHelper ? StageTiles(n % kStages).v() : SolutionTiles(kPair).w();
  }
};

template <class Blocks, class P>
constexpr bool kNormsOutputs = kIsNet<P> && std::is_same_v<Blocks, Cluster<Block::kHelped>>;

// A block that finds outputs has one state, and needs W and P. One that finds a map has two states,
// and needs W alone.
template <bool kOutputs>
constexpr int kStates = kOutputs ? 1 : 2;
template <bool kOutputs>
constexpr int kSolutionParts = kOutputs ? 2 : 1;

}  // namespace tilewright::gated_delta_rule::prefill
