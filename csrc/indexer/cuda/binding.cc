// The indexer's extension module.
#include "csrc/indexer/cuda/prolog/binding.h"

#include "csrc/indexer/cuda/topk/binding.h"

namespace tilewright::indexer {

PYBIND11_MODULE(_indexer_cuda, module) {
  define_common(module);
  define_op<Prolog>(module, "prolog");
  define_op<FewProlog>(module, "few_prolog");
  define_op<TopK>(module, "topk");
}

}  // namespace tilewright::indexer
