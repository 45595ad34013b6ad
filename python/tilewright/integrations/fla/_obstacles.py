"""Why a call stays with flash-linear-attention, if it does."""

import functools

import torch

from tilewright import GATED_DELTA_MAX_HEAD_DIM
from tilewright._runtime.checks import HALF_DTYPES
from tilewright.integrations._obstacles import common_obstacle
from tilewright.integrations.fla._arguments import GATES, OPERANDS, Arguments
from tilewright.integrations.fla._entries import Entry

_CUDA_HEAD_DIM = 128


def cannot_serve(entry: Entry, arguments: Arguments) -> str | None:
    """What FLA takes and our op does not."""
    q, k, v, g, beta = (arguments[name] for name in OPERANDS)
    is_gated = arguments.get("use_gate_in_kernel")
    gates = [x for name in GATES if is_gated and (x := arguments.get(name)) is not None]
    if g is None or beta is None or beta.dim() != 3:
        return "it lacks g, or one beta for each head"
    if is_gated and (arguments.get("A_log") is None or arguments["A_log"].numel() != v.shape[2]):
        return "its gate lacks one A_log for each head"
    if is_gated and arguments.get("safe_gate") and arguments.get("lower_bound") is None:
        return "its safe gate has no lower_bound"
    if entry.is_kda and v.shape[2] != q.shape[2]:
        return "it has more value heads than key heads"
    if max(q.shape[-1], v.shape[-1]) > GATED_DELTA_MAX_HEAD_DIM:
        return f"it has heads above {GATED_DELTA_MAX_HEAD_DIM}"
    if q.dtype not in (*HALF_DTYPES, torch.float32):
        return f"it runs in {q.dtype}"
    same_or_fp32 = {q.dtype, torch.float32}
    if (
        not q.dtype == k.dtype == v.dtype
        or not {x.dtype for x in (g, beta, *gates)} <= same_or_fp32
    ):
        return "it mixes dtypes"
    others = map(arguments.get, ("initial_state", "cu_seqlens"))
    return common_obstacle(q, k, v, g, beta, *gates, *others)


def would_not_gain(entry: Entry, arguments: Arguments) -> str | None:
    """FLA has nothing for a CPU. On a GPU, only our CUDA kernels have been timed against it."""
    q, v = arguments["q"], arguments["v"]
    if q.is_cpu:
        return None
    if not _is_hopper(q.device):
        return "nothing shows our kernels to beat its own off Hopper"
    if not q.shape[-1] == v.shape[-1] == _CUDA_HEAD_DIM:
        return f"our CUDA kernels take heads of {_CUDA_HEAD_DIM}"
    if q.dtype not in ([torch.bfloat16] if entry.is_kda else HALF_DTYPES):
        return f"our CUDA kernel does not take {q.dtype}"
    return None


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
