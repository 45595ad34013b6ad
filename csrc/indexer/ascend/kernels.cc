#include "csrc/indexer/ascend/products.h"
#include "csrc/indexer/ascend/rows.h"

namespace tilewright::indexer {

TILEWRIGHT_KERNEL(prolog, PrologParams, PrologOnCube, PrologOnVector)

}  // namespace tilewright::indexer
