#include "csrc/gated_delta_rule/ascend/output.h"
#include "csrc/gated_delta_rule/ascend/state_pass.h"

namespace tilewright::gated_delta_rule {

TILEWRIGHT_KERNEL(state_pass, StatePassParams, StatePassOnCube, StatePassOnVector)
TILEWRIGHT_KERNEL(output, OutputParams, OutputOnCube, OutputOnVector)

}  // namespace tilewright::gated_delta_rule
