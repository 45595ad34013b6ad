// The family's extension, and the binding of a decode step.
#include "csrc/gated_delta_rule/cuda/kda/binding.h"

#include "csrc/gated_delta_rule/cuda/net/binding.h"
#include "csrc/gated_delta_rule/cuda/parallel/binding.h"
#include "csrc/gated_delta_rule/cuda/prefill/binding.h"
#include "csrc/gated_delta_rule/cuda/step/binding.h"

namespace tilewright::gated_delta_rule {
namespace {

class Decode : public Rule<Params> {
 public:
  Decode(const Record& call, const Record&)
      : Rule(call, call.has("initial_state") ? "initial_state" : "state") {
    bind_operands(call), bind_states(params_.final_state, "state");
    const bool is_kda = tensor("g").rank() == 4;
    kernel_ = decode_kernel(params_, is_bf16_, is_kda);
  }

  void launch(Params& p, uintptr_t stream) const { kernel_->launch(p, stream); }

 private:
  std::optional<Kernel<Params>> kernel_;
};

}  // namespace

PYBIND11_MODULE(_gated_delta_rule_cuda, module) {
  define_common(module);
  define_op<Decode>(module, "decode");
  define_op<Step>(module, "step");
  define_op<Prefill>(module, "prefill");
  define_op<KdaPrefill>(module, "kda_prefill");
  define_op<Maps>(module, "maps");
  define_op<Chain>(module, "chain");
  define_op<NetPrefill>(module, "net_prefill");
}

}  // namespace tilewright::gated_delta_rule
