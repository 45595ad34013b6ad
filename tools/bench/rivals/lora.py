"""The LoRA kernels of vLLM and SGLang. Tokens are routed once, outside the steps, as ours are.

A projection that has a `weight` in place of `y` includes its layer, which both leave to cuBLAS.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from kernels.lora.cases import Layer, packed
from kernels.workload import Step


def vllm(layers: Sequence[Layer]) -> list[Step]:
    """With its default tiles, and a grid for the adapters in use alone. It takes no true ranks."""
    from vllm.lora.ops.triton_ops.lora_expand_op import lora_expand
    from vllm.lora.ops.triton_ops.lora_kernel_metadata import LoRAKernelMeta
    from vllm.lora.ops.triton_ops.lora_shrink_op import lora_shrink
    from vllm.lora.ops.triton_ops.utils import _LORA_A_PTR_DICT, _LORA_B_PTR_DICT

    # It remembers strides by the weights' addresses, at which an earlier case's may have lain.
    _LORA_A_PTR_DICT.clear()
    _LORA_B_PTR_DICT.clear()
    case, ids = layers[0].case, layers[0].ids
    metadata = LoRAKernelMeta.make(case.adapters, case.tokens, ids.device)
    metadata.prepare_tensors(ids)
    routing = metadata.meta_args(case.tokens, specialize_active_lora=True)

    def project(x: Tensor, a: list[Tensor], b: list[Tensor], y: Tensor) -> Tensor:
        hidden = x.new_empty((len(a), case.tokens, case.rank), dtype=torch.float32)
        lora_shrink(x, a, hidden, *routing, 1.0)
        lora_expand(hidden, b, y, *routing, offset_start=0, add_inputs=True)
        return y

    def linear(x: Tensor, a: list[Tensor], b: list[Tensor], weight: Tensor) -> Tensor:
        return project(x, a, b, x @ weight.T)

    run = linear if "weight" in layers[0].projections[0] else project
    return [_in_a_row([partial(run, **one) for one in layer.projections]) for layer in layers]


def sglang(layers: Sequence[Layer]) -> list[Step]:
    """With its own plans for this GPU, which take a second stream only beside a base GEMM."""
    from sglang.srt.lora.dense.plan import DenseLoraKind
    from sglang.srt.lora.dense.runner import DenseLoraRunner
    from sglang.srt.lora.utils import Phase
    from sglang.srt.lora.workspace import LoraWorkspace

    case, ids, ranks = layers[0].case, layers[0].ids, layers[0].ranks
    runner = DenseLoraRunner(LoraWorkspace(), max_loras=case.adapters, device=ids.device)
    runner.begin_batch(
        token_slots=ids,
        lora_ranks=ids.new_full((case.adapters,), case.rank) if ranks is None else ranks,
        scalings=ids.new_ones(case.adapters, dtype=torch.float32),
        num_tokens=case.tokens,
        phase=Phase.PREFILL if layers[0].prefill else Phase.DECODE,
        graph_mode=True,
    )

    def projection(
        x: Tensor,
        a: list[Tensor],
        b: list[Tensor],
        y: Tensor | None = None,
        weight: Tensor | None = None,
    ) -> Callable[[], Tensor]:
        down, up = packed(a, ranks), torch.cat(b, dim=1)  # it keeps the slices in one tensor
        edges = tuple(accumulate((part.shape[1] for part in b), initial=0))
        sizes = case.rank, x.shape[1], edges[-1]
        plan = runner.plan_for(DenseLoraKind.LINEAR, *sizes, num_tokens=case.tokens)
        if weight is not None:
            return partial(runner.apply, x, lambda: x @ weight.T, plan, a=down, b=up, offsets=edges)

        def project() -> Tensor:
            hidden = runner.run_a(x, down, stack=len(a), plan=plan)
            return runner.run_b(hidden, up, y, offsets=edges, plan=plan)

        return project

    return [_in_a_row([projection(**one) for one in layer.projections]) for layer in layers]


def _in_a_row(projections: Sequence[Callable[[], Tensor]]) -> Step:
    return lambda: [project() for project in projections]
