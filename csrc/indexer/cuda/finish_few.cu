// The second kernel for a few tokens: adds the first one's parts, and does all the rest. Latency
// bounds it, so a thread has little to do. A warp has one row, with four columns in each lane, and
// a block has 16 of a token's queries, or its key.
//
// With `kOrdered`, it gives the bits of `project` and `encode`.
#include "csrc/common/cuda/ptx/mma.cuh"
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/indexer/cuda/prolog/few_sums.cuh"
#include "csrc/indexer/cuda/prolog/head.cuh"
#include "csrc/indexer/cuda/prolog/rope.cuh"
#include "csrc/indexer/cuda/prolog/rows.cuh"

namespace tilewright::indexer {
namespace few {

template <class T>
class Rotation {
 public:
  __device__ Rotation(const Rope& rope, int row) : is_neox_(rope.is_neox) {
    const int lane = lane_index() % (kRope / 4);
    const auto load = [&](auto angle) {
      if (kIsInt8<T> || is_neox_) {
        read<decltype(angle), 4>(rope, row, kIsInt8<T> ? lane : lane % (kRope / 8));
      } else {
        read<decltype(angle), 2>(rope, row, lane);
      }
    };
    !kIsInt8<T>&& rope.cos.is_wide ? load(float{}) : load(bf16{});
  }

  __device__ void apply(Four& row) const {
    constexpr int kGap = kRope / 8;  // in lanes
    Four old = row;
    unrolled<4>([&](int i) {
      const float across = __shfl_xor_sync(kAllLanes, old[i], kGap);
      const float partner = is_neox_ ? across : old[i ^ 1];
      const bool is_first = is_neox_ ? lane_index() < kGap : i % 2 == 0;
      if (lane_index() < 2 * kGap) {
        row[i] = turn(old[i], is_first ? -partner : partner, cos_[i], sin_[i]);
      }
    });
  }

 private:
  template <class Angle, int kCount>
  __device__ void read(const Rope& rope, int row, int lane) {
    using Run = AngleRun<Angle, kCount>;
    const Run cos = reinterpret_cast<const Run*>(angles_of(rope.cos, row))[lane];
    const Run sin = reinterpret_cast<const Run*>(angles_of(rope.sin, row))[lane];
    unrolled<4>([&](int i) { cos_[i] = cos[i * kCount / 4], sin_[i] = sin[i * kCount / 4]; });
  }

  const bool is_neox_;
  float cos_[4], sin_[4];
};

// The product of the block's rows and a Hadamard matrix. Each warp makes eight columns of it.
// In order, there is one sum, and each MMA takes the next 16 values of a row as they lie.
template <bool kOrdered>
class Mixer {
 public:
  __device__ Mixer(const uint16_t* transposed, bool wanted) {
    const uint16_t* row = transposed + (8 * warp_index() + lane_row()) * kHeadDim;
    unrolled<kVectors>([&](int i) { matrix_[i] = load_vector<8>(row + first_of(i), wanted); });
    if (kOrdered && wanted) unrolled<kVectors>([&](int i) { transpose_words(matrix_[i].pairs); });
  }

  __device__ void apply(Four& row) const {
    __shared__ alignas(16) uint16_t rows[kRows][kHeadDim + 32];  // padded against bank conflicts
    __shared__ alignas(16) float mixed[kRows][kHeadDim + 8];
    const auto halves = uint2{pack<bf16>(row[0], row[1]), pack<bf16>(row[2], row[3])};
    if constexpr (kOrdered) {  // each 16 words are transposed, as the matrix's are
      const int place = lane_index() / 8 * 16 + lane_index() % 2 * 8 + lane_index() % 8 / 2;
      auto* words = reinterpret_cast<uint32_t*>(rows[warp_index()]) + place;
      words[0] = halves.x, words[4] = halves.y;
    } else {
      reinterpret_cast<uint2*>(rows[warp_index()])[lane_index()] = halves;
    }
    __syncthreads();
    float sum[4] = {}, other[4] = {};
    unrolled<kVectors>([&](int i) {
      const Packed<8> upper = load_shared(shared_address(&rows[lane_row()][first_of(i)]));
      const Packed<8> lower = load_shared(shared_address(&rows[lane_row() + 8][first_of(i)]));
      mma<bf16>(sum, upper.pairs, lower.pairs, matrix_[i].pairs);
      mma<bf16>(kOrdered ? sum : other, upper.pairs + 2, lower.pairs + 2, matrix_[i].pairs + 2);
    });
    if constexpr (!kOrdered) unrolled<4>([&](int i) { sum[i] += other[i]; });
    unrolled<2>([&](int half) {
      auto* pairs = reinterpret_cast<float2*>(&mixed[lane_row() + 8 * half][8 * warp_index()]);
      pairs[lane_part()] = {sum[2 * half], sum[2 * half + 1]};
    });
    __syncthreads();
    row = reinterpret_cast<const Four*>(mixed[warp_index()])[lane_index()];
  }

 private:
  static constexpr int kVectors = kHeadDim / 32;

  __device__ static int first_of(int vector) { return 32 * vector + 8 * lane_part(); }

  Packed<8> matrix_[kVectors];
};

// Any sooner, the next kernel's prefetches would slow the first kernel's loads.
__device__ __forceinline__ void wait_for_sums() {
  pdl_wait();
  pdl_launch_dependents();
}

template <class T, bool kOrdered>
class Finisher {
 public:
  __device__ Finisher(const FewParams& p, int token, bool is_key)
      : p_(p),
        token_(token),
        mixes_(is_key ? p.mixes_keys : p.mixes_queries),
        position_(p.rope, token),
        mixer_(p.hadamards + is_key * kHeadDim * kHeadDim, mixes_) {}

  __device__ void finish_query(int wanted_head) const {
    const int head = min(wanted_head, p_.heads - 1);
    Four of_columns;
    float of_token;
    if constexpr (kIsInt8<T>) {
      of_columns = load_four(p_.scales.of_weights + head * kHeadDim);
      of_token = p_.scales.of_tokens.data[token_ * p_.scales.of_tokens.strides[0]];
    }
    const Rotation<T> rotation(p_.rope, position_.row(p_.rope));
    wait_for_sums();
    const WeightSum<kOrdered> weight_sum(p_.of_x, token_, head);
    Four query = sum_of_query(head);
    if constexpr (kIsInt8<T>) {
      unrolled<4>([&](int i) { query[i] = query[i] * of_token * of_columns[i]; });
    }
    query.round();
    const float weight = head_weight(p_, weight_sum.total());
    const Quantiser<T> quantiser = encode(query, rotation);
    if (wanted_head != head) return;

    const Row row = {uint32_t(token_), uint32_t(head)};
    reinterpret_cast<uint32_t*>(row.codes(p_.queries))[lane_index()] = codes(query, quantiser);
    if (lane_index()) return;
    if constexpr (kIsInt8<T>) {
      row.scale<uint16_t>(p_.queries) = quantiser.scale;
      p_.head_weights.data[row.offset(p_.head_weights)] = pack<fp16>(weight, 0);
    } else {
      row.scale<float>(p_.queries) = weight * quantiser.scale;
    }
  }

  // The first warp has the key. The others help to add its parts, and to mix it.
  __device__ void finish_key() const {
    const Four gamma = load_four(p_.layer_norm), beta = load_four(p_.layer_norm + kHeadDim);
    const int slot = live_slot(p_.cache, token_, position_.row(p_.rope));
    const Rotation<T> rotation(p_.rope, position_.row(p_.rope));
    wait_for_sums();
    const KeySums<T, kOrdered> sums(p_.of_x, token_);
    Four key;
    if (warp_index() == 0) {
      key = sums.normalised(gamma, beta, p_.eps);
      if constexpr (kIsInt8<T>) key.round();
    } else {
      key = gamma;  // any row that keeps the divisions off their slow path
    }
    const Quantiser<T> quantiser = encode(key, rotation);
    if (warp_index() || slot < 0) return;

    const Row row = Row::of_slot(p_.cache, slot);
    if (p_.cache.is_aligned) {
      reinterpret_cast<uint32_t*>(row.codes(p_.cache))[lane_index()] = codes(key, quantiser);
    } else {
      scatter_codes(p_.cache, row.codes(p_.cache), 4 * lane_index(), codes(key, quantiser));
    }
    if (lane_index() == 0) row.scale<decltype(quantiser.scale)>(p_.cache) = quantiser.scale;
  }

 private:
  // Integers add up exactly in any order, and a chain of e4m3 leaves its total in the last part.
  __device__ Four sum_of_query(int head) const {
    const FewProduct& product = p_.of_q_norm;
    if constexpr (kOrdered && !kIsInt8<T>) {
      const int last = (token_ + 1) * product.parts - 1;
      return load_four(product.sums + last * product.columns + head * kHeadDim);
    } else {
      return add_parts<Sum<T>>(product, token_, head * kHeadDim, 0, 1);
    }
  }

  __device__ Quantiser<T> encode(Four& row, const Rotation<T>& rotation) const {
    rotation.apply(row);
    if (mixes_) mixer_.apply(row);
    if constexpr (kIsInt8<T>) row.round();
    // As integers, magnitudes keep their order, and NaN is the largest.
    const float own = larger(larger(row[0], row[1]), larger(row[2], row[3]));
    return Quantiser<T>(p_, __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(own))));
  }

  __device__ static uint32_t codes(const Four& row, const Quantiser<T>& quantiser) {
    return Quantiser<T>::codes(row.values, row.values + 2, quantiser.gain);
  }

  const FewParams& p_;
  const int token_;
  const bool mixes_;
  const Position<T> position_;
  const Mixer<kOrdered> mixer_;
};

// The first kernel has waited for all earlier work, so only its sums need waiting for.
template <class T, bool kOrdered>
__global__ void __launch_bounds__(kThreads, 2) finish_few(const __grid_constant__ FewParams p) {
  const int token = blockIdx.x % p.tokens, group = blockIdx.x / p.tokens - 1;
  const Finisher<T, kOrdered> finisher(p, token, group < 0);
  group < 0 ? finisher.finish_key() : finisher.finish_query(group * kRows + warp_index());
}

template <class T>
Kernel<FewParams> configure(const FewParams& p) {
  return {p.is_ordered ? finish_few<T, true> : finish_few<T, false>,
          {p.tokens * (1 + ceil_div(p.heads, kRows)), kThreads}};
}

}  // namespace few

Kernel<FewParams> finish_few_kernel(const FewParams& p, Operands operands) {
  return operands == Operands::kInt8 ? few::configure<int8_t>(p) : few::configure<e4m3>(p);
}

}  // namespace tilewright::indexer
