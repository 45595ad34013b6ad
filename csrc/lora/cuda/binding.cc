#include "csrc/lora/cuda/binding.h"

#include "csrc/lora/cuda/linear/binding.h"
#include "csrc/lora/cuda/moe/binding.h"

namespace tilewright::lora {

PYBIND11_MODULE(_lora_cuda, module) {
  define_common(module);
  define_op<Lora<Params>>(module, "lora");
  define_op<linear::Adding>(module, "linear_add");
  define_op<linear::Expanding>(module, "linear_expand");
  define_op<moe::Update>(module, "moe_update");
  define_op<moe::Apply>(module, "moe_apply");
}

}  // namespace tilewright::lora
