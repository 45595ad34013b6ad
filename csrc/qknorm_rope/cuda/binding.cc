// Binds a `Rotate`, a `Store` or a `NormCall` to its kernel.
#include "csrc/common/cuda/host/binding.h"

#include "csrc/qknorm_rope/cuda/params.h"
#include "csrc/qknorm_rope/cuda/rms_norm.h"

namespace tilewright::qknorm_rope {
namespace {

class QkNormRope : public Binding<Params> {
 public:
  QkNormRope(const Record& call, const Record& plan) : Binding(call) {
    Params& p = params_;
    const Tensor q = bind_part(p.parts[kQ], "q", tensor("q_weight"));
    bind_part(p.parts[kK], "k", tensor("k_weight"));
    p.tokens = q.size(0), p.head_dim = q.size(2), p.rounds = plan.get("rounds");
    p.is_neox = call.get<bool>("is_neox"), p.round_norm = call.get<bool>("round_norm");
    bind(p.eps, "eps"), bind(p.weight_offset, "weight_offset");
    const Tensor table = bind(p.table, "cos_sin_cache");
    p.positions.limit = table.size(0), p.rope_dim = table.size(1);
    int64_t* strides = p.positions.strides;
    if (bind(p.positions, "positions").rank() == 2) std::swap(strides[0], strides[1]);
    if (call.has("mrope_section")) describe_sections(plan);
    if (call.has("v")) bind_store();
    const Variant variant = {plan.get<bool>("vectorised"), call.has("v")};
    kernel_ = (q.is("bfloat16") ? bf16_kernel : fp16_kernel)(p, variant);
  }

  void launch(Params& p, uintptr_t stream) const { kernel_->launch(p, stream); }

 private:
  Tensor bind_part(Part& part, const char* name, const Tensor& weight = {}) {
    const Tensor heads = bind(part.data, tensor(name));
    part.token_stride = heads.stride(0), part.head_stride = heads.stride(1);
    part.stride = heads.stride(2), part.heads = heads.size(1);
    bind(part.weight, weight);
    part.weight_stride = weight.stride(0), part.weight_is_fp32 = weight.is("float32");
    return heads;
  }

  void describe_sections(const Record& plan) {
    Sections& sections = params_.sections;
    const Record rows = plan["row_of_each_frequency"];
    for (int i = 0; i < std::min(rows.length(), kMaxFrequencies); ++i) {
      sections.rows[i / 16] |= rows.item(i).as<uint32_t>() << (i % 16 * 2);
    }
    sections.deciding_rows = plan.get("deciding_rows");
  }

  Tensor bind_cache(Cache& cache, const char* name, const char* scale, const char* scale_tensor) {
    const Tensor given = bind(cache.data, tensor(name));
    cache.block_stride = given.stride(0), cache.token_stride = given.stride(1);
    cache.head_stride = given.stride(2), cache.stride = given.stride(3);
    cache.scale = 1;
    bind(cache.scale, scale), bind(cache.scale_tensor, tensor(scale_tensor));
    return given;
  }

  void bind_store() {
    Params& p = params_;
    bind_part(p.parts[kV], "v");
    const Tensor cache = bind_cache(p.parts[kK].cache, "k_cache", "k_scale", "k_scale_tensor");
    bind_cache(p.parts[kV].cache, "v_cache", "v_scale", "v_scale_tensor");
    bind(p.slots, "slots"), p.slots.limit = cache.size(0) * cache.size(1);
    p.block_size = cache.size(0) ? cache.size(1) : 0;
    p.cache_format = cache.is("bfloat16")  ? Format::kBf16
                     : cache.is("float16") ? Format::kFp16
                                           : Format::kFp8;
  }

  std::optional<Kernel<Params>> kernel_;
};

class RmsNorm : public Binding<NormParams> {
 public:
  RmsNorm(const Record& call, const Record& plan) : Binding(call) {
    NormParams& p = params_;
    const Tensor x = bind(p.x, "x");
    bind(p.weight, "weight"), bind(p.residual, "residual"), bind(p.out, "out");
    bind(p.eps, "eps"), bind(p.weight_offset, "weight_offset");
    p.width = x.size(1), p.inverse_width = 1.0f / p.width;
    kernel_ = rms_norm_kernel(x.size(0), p.width, x.is("bfloat16"), plan.get<bool>("vectorised"));
  }

  void launch(NormParams& p, uintptr_t stream) const { kernel_->launch(p, stream); }

 private:
  std::optional<Kernel<NormParams>> kernel_;
};

}  // namespace

PYBIND11_MODULE(_qknorm_rope_cuda, module) {
  define_common(module);
  define_op<QkNormRope>(module, "qknorm_rope");
  define_op<RmsNorm>(module, "rms_norm");
}

}  // namespace tilewright::qknorm_rope
