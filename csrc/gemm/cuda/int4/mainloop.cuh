// A warpgroup's MMAs in an int4 kernel. It dequantises the next batch of them while the tensor
// cores have this one.
#pragma once

#include "csrc/common/cuda/gemm/epilogue.cuh"
#include "csrc/common/cuda/ptx/wgmma.cuh"
#include "csrc/gemm/cuda/int4/dequantise.cuh"
#include "csrc/gemm/cuda/int4/feed.cuh"

namespace tilewright::gemm::w4 {

template <class Tile>
class Mainloop {
  using T = typename Tile::T;
  static constexpr int kTokens = Tile::kTokens, kSlabs = Tile::kSlabs;
  static constexpr bool kByWarps = kTokens == 8;  // for so few, `mma` is faster than `wgmma`
  static constexpr int kWords = kStepK / 16;      // a thread's of a record, one for each MMA
  static constexpr int kBatchWords = kByWarps || kTokens >= 64 ? 2 / kSlabs : 4;
  static_assert(!kByWarps || kSlabs == 1);

  using Batch = Fragment[kBatchWords][kSlabs];

 public:
  using Accs = Accumulator<kTokens>[kSlabs];

  __device__ Mainloop(const Feed<Tile>& feed, PipelineStage* stages, int warpgroup)
      : layout_(feed.layout),
        pipeline_(
            static_cast<PipelineStage*>(__cvta_shared_to_generic(held(shared_address(stages)))),
            feed.pipeline),
        tokens_{held(smem_base().address)},
        records_(held(tokens_.below(2 * kTokens).address +
                      warpgroup * kSlabs * layout_.record_bytes())) {}

  __device__ __forceinline__ void run(Accs& acc, int steps) {
    unrolled<kSlabs>([&](int slab) { acc[slab] = {}, acc[slab].fence_operand(); });
    if (layout_.groups > 1) return run<Dequantiser<T>, 2>(acc, steps);
    if constexpr (std::is_same_v<T, bf16>) {
      if (!layout_.has_zeros) return run<SymmetricDequantiser, kWords>(acc, steps);
    }
    run<Dequantiser<T>, kWords>(acc, steps);
  }

 private:
  // Or else ptxas would work the address out anew in every step.
  __device__ static uint32_t held(uint32_t address) { return uniform(address + lane_index()); }

  // The scales may change after every `kGroupWords`.
  template <class Dequantise, int kGroupWords>
  __device__ __forceinline__ void run(Accs& acc, int steps) {
    PipelineStage* last = &pipeline_.stage();
    bool releases_last = false;
#pragma unroll 1
    do {
      const int stage = pipeline_.first_row() * SmemTile::kRowBytes;
      const auto record = [&](int slab) {
        return records_ + stage + slab * layout_.record_bytes();
      };
      Packed<8> codes[kSlabs][kWords / 4];
      Dequantise dequantise[kSlabs];
      pipeline_.consumer_wait();
      for_each(codes, [&](Packed<8>& four, int slab, int half) {
        four = load_shared(record(slab) + (half * kWarpgroupSize + thread_in_group()) * 16);
      });
      unrolled<kWords / kBatchWords>([&](int batch) {
        Batch weights;
        for_each(weights, [&](Fragment& fragment, int i, int slab) {
          const int word = batch * kBatchWords + i;
          if (word % kGroupWords == 0)
            dequantise[slab].read(record(slab), layout_, word * layout_.groups / kWords);
          fragment = dequantise[slab](codes[slab][word / 4].pairs[word % 4]);
        });
        multiply(acc, weights, stage, batch * kBatchWords);
        if (batch == 0 && releases_last) last->empty.arrive();
      });
      if constexpr (kByWarps) {
        pipeline_.stage().empty.arrive();
      } else {
        last = &pipeline_.stage(), releases_last = true;
      }
      pipeline_.advance();
    } while (--steps);
    if constexpr (!kByWarps) warpgroup_wait();
    unrolled<kSlabs>([&](int slab) {
      acc[slab].fence_operand();
      unrolled<kTokens / 2>(
          [&](int i) { acc[slab][i] = times(acc[slab][i], Dequantise::kShortfall); });
    });
    if (releases_last) last->empty.arrive();
  }

  // On return, at least the batch before this one has ended. `stage` counts bytes from the first.
  __device__ __forceinline__ void multiply(Accs& acc, Batch& weights, int stage, int word) const {
    const int half = word / 4 * kTokens * SmemTile::kRowBytes;
    if constexpr (kByWarps) {
      const uint32_t row = tokens_.vector(lane_index() % 8, word % 4 * 2 + lane_index() / 8);
      const Packed<8> tokens = ldmatrix(row + stage + half);
      unrolled<kBatchWords>([&](int i) {
        mma<T>(acc[0].values, weights[i][0], tokens.pairs[2 * i], tokens.pairs[2 * i + 1]);
      });
    } else {
      for_each(weights, [&](Fragment& fragment, int, int) {
        for (uint32_t& pair : fragment.pairs) fence_operand(reinterpret_cast<int&>(pair));
      });
      warpgroup_arrive();
      for_each(weights, [&](const Fragment& fragment, int i, int slab) {
        wgmma<T>(acc[slab], fragment,
                 columns_of(tokens_).advanced(stage).advanced(half + (word % 4 + i) * 32));
      });
      warpgroup_commit_batch();
      warpgroup_wait<1>();
    }
  }

  const Layout& layout_;
  Pipeline<DynamicState> pipeline_;
  const SmemTile tokens_;   // of the first stage
  const uint32_t records_;  // the warpgroup's, in the first stage
};

}  // namespace tilewright::gemm::w4
