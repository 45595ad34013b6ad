// The second kernel for a few tokens: adds the first one's parts, and does all the rest. Latency
// bounds it, so a thread has little to do. A warp has one row, with four columns in each lane, and
// a block has 16 of a token's queries, or its key.
#include "csrc/common/cuda/ptx/mma.cuh"
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/indexer/cuda/prolog/rope.cuh"
#include "csrc/indexer/cuda/prolog/rows.cuh"

namespace tilewright::indexer {
namespace {

constexpr int kRows = 16, kThreads = kRows * kWarpSize;

struct alignas(16) Four {
  float values[4];

  __device__ float& operator[](int i) { return values[i]; }
  __device__ void round() { round_to_bf16(values), round_to_bf16(values + 2); }
};

__device__ __forceinline__ float sum_of_lanes(float value) {
  unrolled<5>([&](int bit) { value += __shfl_xor_sync(kAllLanes, value, 1 << bit); });
  return value;
}

__device__ __forceinline__ Four load_four(const float* row) {
  const float4 four = __ldcg(reinterpret_cast<const float4*>(row) + lane_index());
  return {four.x, four.y, four.z, four.w};
}

// Adds this lane's columns of every `step`-th part from `first` on, several loads at a time.
template <class Acc>
__device__ __forceinline__ Four add_parts(const FewProduct& product, int token, int column,
                                          int first, int step) {
  constexpr int kAtOnce = 4;
  Acc total[4] = {};
#pragma unroll 1
  for (; first < product.parts; first += kAtOnce * step) {
    Four terms[kAtOnce] = {};
    unrolled<kAtOnce>([&](int i) {
      const int part = first + i * step, row = token * product.parts + part;
      if (part < product.parts) terms[i] = load_four(product.sums + row * product.columns + column);
    });
    unrolled<4 * kAtOnce>(
        [&](int i) { total[i % 4] += reinterpret_cast<Acc&>(terms[i / 4][i % 4]); });
  }
  return {float(total[0]), float(total[1]), float(total[2]), float(total[3])};
}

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
class Mixer {
 public:
  __device__ Mixer(const uint16_t* transposed, bool wanted) {
    const uint16_t* row = transposed + (8 * warp_index() + lane_row()) * kHeadDim;
    unrolled<kVectors>([&](int i) { matrix_[i] = load_vector<8>(row + first_of(i), wanted); });
  }

  __device__ void apply(Four& row) const {
    __shared__ alignas(16) uint16_t rows[kRows][kHeadDim + 32];  // padded against bank conflicts
    __shared__ alignas(16) float mixed[kRows][kHeadDim + 8];
    const auto halves = uint2{pack<bf16>(row[0], row[1]), pack<bf16>(row[2], row[3])};
    reinterpret_cast<uint2*>(rows[warp_index()])[lane_index()] = halves;
    __syncthreads();
    float even[4] = {}, odd[4] = {};
    unrolled<kVectors>([&](int i) {
      const Packed<8> upper = load_shared(shared_address(&rows[lane_row()][first_of(i)]));
      const Packed<8> lower = load_shared(shared_address(&rows[lane_row() + 8][first_of(i)]));
      mma<bf16>(even, upper.pairs, lower.pairs, matrix_[i].pairs);
      mma<bf16>(odd, upper.pairs + 2, lower.pairs + 2, matrix_[i].pairs + 2);
    });
    unrolled<2>([&](int half) {
      auto* pairs = reinterpret_cast<float2*>(&mixed[lane_row() + 8 * half][8 * warp_index()]);
      pairs[lane_part()] = {even[2 * half] + odd[2 * half], even[2 * half + 1] + odd[2 * half + 1]};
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

template <class T>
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
    const int parts = p_.of_x.parts;  // up to two for each lane
    const float* terms = p_.of_x.sums + token_ * parts * kSumColumns + kHeadDim + head;
    const auto term = [&](int part) {
      return part < parts ? __ldcg(terms + part * kSumColumns) : 0;
    };
    const float early = term(lane_index()), late = term(kWarpSize + lane_index());
    Four query = add_parts<Sum<T>>(p_.of_q_norm, token_, head * kHeadDim, 0, 1);
    if constexpr (kIsInt8<T>) {
      unrolled<4>([&](int i) { query[i] = query[i] * of_token * of_columns[i]; });
    }
    query.round();
    const float weight = head_weight(p_, sum_of_lanes(early + late));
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
    constexpr int kAdders = 8;
    __shared__ Four subtotals[kAdders][kWarpSize];
    const Four gamma = load_four(p_.layer_norm), beta = load_four(p_.layer_norm + kHeadDim);
    const int slot = live_slot(p_.cache, token_, position_.row(p_.rope));
    const Rotation<T> rotation(p_.rope, position_.row(p_.rope));
    wait_for_sums();
    if (const int warp = warp_index(); warp < kAdders) {
      subtotals[warp][lane_index()] = add_parts<float>(p_.of_x, token_, 0, warp, kAdders);
    }
    __syncthreads();
    Four key = {};
    if (warp_index() == 0) {
      unrolled<kAdders>([&](int warp) {
        Four subtotal = subtotals[warp][lane_index()];
        unrolled<4>([&](int i) { key[i] += subtotal[i]; });
      });
      if constexpr (!kIsInt8<T>) key.round();
      normalise(key, gamma, beta);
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
  __device__ void normalise(Four& key, Four gamma, Four beta) const {
    const float mean = sum_of_lanes((key[0] + key[1]) + (key[2] + key[3])) * (1.0f / kHeadDim);
    float squares = 0;
    unrolled<4>([&](int i) { key[i] -= mean, squares = fmaf(key[i], key[i], squares); });
    const float gain = rsqrtf(sum_of_lanes(squares) * (1.0f / kHeadDim) + p_.eps);
    unrolled<4>([&](int i) { key[i] = fmaf(key[i] * gain, gamma[i], beta[i]); });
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
  const Mixer mixer_;
};

// The first kernel has waited for all earlier work, so only its sums need waiting for.
template <class T>
__global__ void __launch_bounds__(kThreads, 2) finish_few(const __grid_constant__ FewParams p) {
  const int token = blockIdx.x % p.tokens, group = blockIdx.x / p.tokens - 1;
  const Finisher<T> finisher(p, token, group < 0);
  group < 0 ? finisher.finish_key() : finisher.finish_query(group * kRows + warp_index());
}

}  // namespace

Kernel<FewParams> finish_few_kernel(const FewParams& p, Operands operands) {
  return {operands == Operands::kInt8 ? finish_few<int8_t> : finish_few<e4m3>,
          {p.tokens * (1 + ceil_div(p.heads, kRows)), kThreads}};
}

}  // namespace tilewright::indexer
