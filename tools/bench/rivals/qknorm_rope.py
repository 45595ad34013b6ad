"""SGLang's fused QK-norm + RoPE, which works in place on the same views as ours."""

from collections.abc import Sequence
from functools import partial

from kernels.qknorm_rope.cases import Inputs
from kernels.workload import Outputs, Step

_TENSORS = ("q", "k", "q_weight", "k_weight", "cos_sin_cache", "positions")


def sglang(sets: Sequence[Inputs]) -> list[Step]:
    from sglang.kernels.ops.diffusion.rope.qknorm_rope_jit import fused_inplace_qknorm_rope

    def step(inputs: Inputs) -> Outputs:
        tensors = [inputs[name] for name in _TENSORS]
        fused_inplace_qknorm_rope(*tensors, is_neox=inputs["is_neox"], eps=inputs["eps"])
        return inputs["q"], inputs["k"]

    return [partial(step, inputs) for inputs in sets]
