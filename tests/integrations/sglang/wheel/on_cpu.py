"""What lets SGLang's LoRA, and ours in it, run on a CPU. An engine loads it as a plug-in."""

from functools import wraps

import torch

from tilewright._runtime import triton_support

ENTRY_POINT = f"[sglang.srt.plugins]\non_cpu = {__name__}:allow_models\n"
DTYPE = torch.float16  # Triton's interpreter has no bf16

_FACTORIES = ("arange", "empty", "full", "ones", "tensor", "zeros")


def allow_lora(patch=setattr):
    """There is no pinned memory and no `cuda` back end. Only SGLang's kernels are interpreted."""
    from sglang.kernels.ops.lora.dense import lora_tuning_config
    from sglang.kernels.ops.lora.moe import fused_moe_lora_kernel as moe_kernels
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe, fused_moe_triton_config
    from sglang.srt.lora import lora_moe_runners

    from tilewright.integrations.sglang._lora import linear, trials

    for name in _FACTORIES:
        patch(torch, name, _unpinned(getattr(torch, name)))
    patch(torch.Tensor, "pin_memory", lambda tensor: tensor)
    for tuning in (lora_tuning_config, fused_moe_triton_config):
        patch(tuning, "get_device_name", lambda: "cpu")
    patch(fused_moe, "moe_align_block_size", _sort_by_expert)
    patch(moe_kernels, "fused_moe_lora", moe_kernels._fused_moe_lora)  # its op is for CUDA alone
    patch(lora_moe_runners, "_SPARSITY_FACTOR", 0)  # so that it always sorts in Python
    patch(trials, "KERNELS", None)
    patch(linear, "FUSED_DTYPE", DTYPE)
    patch(triton_support, "INTERPRETING", False)


def allow_models():
    """With no platform, RoPE would import a kernel from vLLM, and ranks would talk over NCCL."""
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers.rotary_embedding import base

    allow_lora()
    base._is_cpu = True
    make_group = parallel_state.init_model_parallel_group
    parallel_state.init_model_parallel_group = lambda *args, **options: make_group(
        *args, **options | {"use_pynccl": False, "use_custom_allreduce": False}
    )


def _unpinned(factory):
    @wraps(factory)
    def make(*args, pin_memory=False, **kwargs):
        return factory(*args, **kwargs)

    return make


def _sort_by_expert(topk_ids, block, experts, **_):
    """The pairs in padded blocks of one expert, each block's expert, and the padded count."""
    flat, pairs, owners = topk_ids.flatten(), [], []
    for expert in flat.unique().tolist():
        own = (flat == expert).nonzero()[:, 0].tolist()
        own += [len(flat)] * (-len(own) % block)
        pairs += own
        owners += [expert] * (len(own) // block)
    return [torch.tensor(part, dtype=torch.int32) for part in (pairs, owners, [len(pairs)])]
