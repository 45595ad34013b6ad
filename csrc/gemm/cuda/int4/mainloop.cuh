// The two ends of the pipeline, which both int4 kernels share.
//
// The weights are wgmma's 64 rows, as only that operand can come from registers. A stage holds one
// step: two smem tiles of tokens, and then the records of the tile's slabs.
#pragma once

#include "csrc/common/cuda/gemm/epilogue.cuh"
#include "csrc/common/cuda/pipeline.cuh"
#include "csrc/common/cuda/ptx/tma.cuh"
#include "csrc/common/cuda/ptx/wgmma.cuh"
#include "csrc/gemm/cuda/int4/dequantise.cuh"

namespace tilewright::gemm::w4 {

constexpr int kMaxStages = 16;

// Each of a block's warpgroups multiplies `kSlabs` slabs by all its tokens.
template <class Type, int kTokenCount, int kWarpgroupCount, int kSlabCount>
struct Tile {
  using T = Type;
  static constexpr int kTokens = kTokenCount, kWarpgroups = kWarpgroupCount, kSlabs = kSlabCount;
  static constexpr int kAllSlabs = kWarpgroups * kSlabs, kColumns = kAllSlabs * kSlabColumns;
  static constexpr int kWarps = 4 * kWarpgroups;
};

// What fills the stages.
template <class Tile>
struct Feed {
  CUtensorMap tokens;
  const char* records;
  Layout layout;
  int slabs, token_rows;
  PipelineShape pipeline;

  // With as many stages as fit in `bytes`.
  Feed(const Problem& p, int bytes)
      : layout(p.layout),
        slabs(ceil_div(p.n, kSlabColumns)),
        token_rows(std::min(+Tile::kTokens, p.m)) {
    // TMA is slow to fill rows with zeros, and nothing reads the accumulators of absent tokens.
    tokens = map_operand(p, p.a, p.m, token_rows);
    const int record_bytes =
        round_up(Tile::kAllSlabs * layout.record_bytes(), SmemTile::kAlignment);
    pipeline.stage_rows = 2 * Tile::kTokens + record_bytes / SmemTile::kRowBytes;
    pipeline.stages = std::min(bytes / (pipeline.stage_rows * SmemTile::kRowBytes), +kMaxStages);
  }

  int shared_bytes() const { return pipeline.rows() * SmemTile::kRowBytes; }

  void retarget(const Matrix& a, const Matrix& b) {
    tilewright::retarget(tokens, a.data), records = static_cast<const char*>(b.data);
  }
};

// Of the result, and of K.
struct Work {
  int token, column, first_step, end_step;
};

// One thread.
template <class Tile>
class Producer {
 public:
  __device__ Producer(const Feed<Tile>& feed, PipelineStage* stages)
      : feed_(feed), pipeline_(stages, feed.pipeline) {}

  // Has the L2 fetch the first `steps` of the weights, which is safe ahead of `pdl_wait`.
  __device__ __forceinline__ void prefetch(const Work& work, int steps) const {
    prefetch_tensor_maps(feed_.tokens);
#pragma unroll 1
    for (int step = work.first_step; step < min(work.first_step + steps, work.end_step); ++step)
      tma_prefetch_1d(records(work, step), record_bytes(work));
  }

  __device__ __forceinline__ void load(const Work& work) {
#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step, pipeline_.advance()) {
      Mbarrier& full = pipeline_.producer_acquire();
      const SmemTile stage = smem_base().below(pipeline_.first_row());
      full.arrive_and_expect_tx(record_bytes(work) + 2 * feed_.token_rows * SmemTile::kRowBytes);
      tma_load_1d(stage.below(2 * Tile::kTokens).address, records(work, step), record_bytes(work),
                  full);
      unrolled<2>([&](int half) {
        const Coord3 at = {0, work.token, step * kStepK + half * SmemTile::kColumns};
        tma_load(stage.below(half * Tile::kTokens), feed_.tokens, at, full);
      });
    }
  }

 private:
  __device__ const char* records(const Work& work, int step) const {
    const int64_t first = int64_t{step} * feed_.slabs + work.column / kSlabColumns;
    return feed_.records + first * feed_.layout.record_bytes();
  }
  // A slab past the last is multiplied from what the stage held before, and never written.
  __device__ int record_bytes(const Work& work) const {
    return min(Tile::kAllSlabs, feed_.slabs - work.column / kSlabColumns) *
           feed_.layout.record_bytes();
  }

  const Feed<Tile>& feed_;
  Pipeline<DynamicState> pipeline_;
};

// One warpgroup. It dequantises the next batch of MMAs while the tensor cores have this one.
template <class Tile>
class Mainloop {
  using T = typename Tile::T;
  static constexpr int kSlabs = Tile::kSlabs;
  static constexpr int kWords = kStepK / 16;  // a thread's of a record, one for each MMA
  static constexpr int kBatchWords = Tile::kTokens < 64 ? 4 / kSlabs : 2;

 public:
  using Accs = Accumulator<Tile::kTokens>[kSlabs];

  __device__ Mainloop(const Feed<Tile>& feed, PipelineStage* stages, int warpgroup)
      : layout_(feed.layout),
        pipeline_(
            static_cast<PipelineStage*>(__cvta_shared_to_generic(held(shared_address(stages)))),
            feed.pipeline),
        tokens_(columns_of({held(smem_base().address)})),
        records_(held(smem_base().below(2 * Tile::kTokens).address +
                      warpgroup * kSlabs * layout_.record_bytes())) {}

  __device__ __forceinline__ void run(Accs& acc, int steps) {
    unrolled<kSlabs>([&](int slab) { acc[slab] = {}, acc[slab].fence_operand(); });
    layout_.groups == 1 ? run<kWords>(acc, steps) : run<2>(acc, steps);
  }

 private:
  // Or else ptxas would work the address out anew in every step.
  __device__ static uint32_t held(uint32_t address) { return uniform(address + lane_index()); }

  // The scales may change after every `kGroupWords`.
  template <int kGroupWords>
  __device__ __forceinline__ void run(Accs& acc, int steps) {
    PipelineStage* last = &pipeline_.stage();
    bool releases = false;
#pragma unroll 1
    do {
      const int stage = pipeline_.first_row() * SmemTile::kRowBytes;
      const auto record = [&](int slab) {
        return records_ + stage + slab * layout_.record_bytes();
      };
      Packed<8> codes[kSlabs][kWords / 4];
      Dequantiser<T> dequantise[kSlabs];
      pipeline_.consumer_wait();
      for_each(codes, [&](Packed<8>& four, int slab, int half) {
        four = load_shared(record(slab) + (half * kWarpgroupSize + thread_in_group()) * 16);
      });
      unrolled<kWords / kBatchWords>([&](int batch) {
        Fragment weights[kBatchWords][kSlabs];
        for_each(weights, [&](Fragment& fragment, int i, int slab) {
          const int word = batch * kBatchWords + i;
          if (word % kGroupWords == 0)
            dequantise[slab].read(record(slab), layout_, word * layout_.groups / kWords);
          fragment = dequantise[slab](codes[slab][word / 4].pairs[word % 4]);
          for (uint32_t& pair : fragment.pairs) fence_operand(reinterpret_cast<int&>(pair));
        });
        warpgroup_arrive();
        for_each(weights, [&](const Fragment& fragment, int i, int slab) {
          const int word = batch * kBatchWords + i;
          const int bytes = word / 4 * Tile::kTokens * SmemTile::kRowBytes + word % 4 * 32;
          wgmma<T>(acc[slab], fragment, tokens_.advanced(stage).advanced(bytes));
        });
        warpgroup_commit_batch();
        warpgroup_wait<1>();
        if (batch == 0 && releases) last->empty.arrive();
      });
      last = &pipeline_.stage(), releases = lane_index() == 0;
      pipeline_.advance();
    } while (--steps);
    warpgroup_wait();
    unrolled<kSlabs>([&](int slab) { acc[slab].fence_operand(); });
    if (releases) last->empty.arrive();
  }

  const Layout& layout_;
  Pipeline<DynamicState> pipeline_;
  const KMajorDescriptor tokens_;  // of the first stage
  const uint32_t records_;         // the warpgroup's, in the first stage
};

}  // namespace tilewright::gemm::w4
