#include "csrc/lora/cuda/binding.h"

#include "csrc/lora/cuda/linear/binding.h"

namespace tilewright::lora {

PYBIND11_MODULE(_lora_cuda, module) {
  define_common(module);
  define_op<Lora<Params>>(module, "lora");
  define_op<linear::Adding>(module, "linear_add");
  define_op<linear::Expanding>(module, "linear_expand");
}

}  // namespace tilewright::lora
