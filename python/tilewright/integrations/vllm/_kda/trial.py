"""Compares a kernel of vLLM's with ours, on a small step with a layer's heads, gate and dtypes."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.integrations._compatibility import Incompatible, named_parameters
from tilewright.integrations._trial import Normal, require_close

Kernel = Callable[..., Any]

_BOUNDS, _OFFSETS = [0, 1, 6, 76], [0, 0, 64]
_DECODE_ROWS = [2, 0, 1]  # 0 is padding


class Kind(NamedTuple):
    """All that a trial vouches for."""

    heads: int
    dim: int
    lower_bound: float | None
    dtype: torch.dtype
    state_dtype: torch.dtype
    device: torch.device

    @classmethod
    def of_layer(cls, layer: Any) -> "Kind":
        dtypes = layer.model_config.dtype, layer.get_state_dtype()[1]
        sizes = layer.local_num_heads, layer.head_dim
        return cls(*sizes, layer.gate_lower_bound, *dtypes, layer.A_log.device)

    @classmethod
    def of_call(cls, arguments: dict[str, Any]) -> "Kind | None":
        g, state = arguments.get("raw_g", arguments.get("g")), arguments.get("initial_state")
        if g is None or state is None:
            return None
        heads, dim = g.shape[-2:]
        return cls(heads, dim, arguments.get("lower_bound"), g.dtype, state.dtype, g.device)


def require_same_kernel(ours: Kernel, theirs: Kernel, kind: Kind) -> None:
    """Each of their parameters must be one of ours, with its default. Raises `Incompatible`."""
    name, parameters = ours.__name__, named_parameters(theirs)
    our_own, their_own = (inspect.signature(kernel).parameters for kernel in (ours, theirs))
    for key in parameters:
        if key not in our_own or our_own[key].default != their_own[key].default:
            raise Incompatible(f"{name} takes {their_own[key]}")

    with torch.inference_mode():
        got, expected = (_results(kernel, parameters, kind) for kernel in (ours, theirs))
    for part in expected:
        require_close(f"the {part} of {name}", got[part], expected[part])


def _results(kernel: Kernel, parameters: list[str], kind: Kind) -> dict[str, Tensor]:
    arguments = _arguments(kind, decode="state_indices" in parameters)
    if "workspace" in parameters:
        size = torch.ops._flashkda_C.get_workspace_size(_BOUNDS[-1], kind.heads, len(_OFFSETS))
        arguments["workspace"] = torch.empty(size, dtype=torch.uint8, device=kind.device)
    o, states = kernel(**{key: arguments[key] for key in parameters if key in arguments})
    results = {"output": o[0], "state": states}
    if "checkpoint_state" in parameters:
        results["checkpoint"] = arguments["checkpoint_state"][-1:]
    return results


def _arguments(kind: Kind, decode: bool) -> dict[str, Any]:
    """Under every name that a kernel may have for them. The gates forget slowly."""
    normal, heads, dim = Normal(kind.device, kind.dtype), kind.heads, kind.dim
    tokens = len(_DECODE_ROWS) if decode else _BOUNDS[-1]
    q, k, v, g, out = normal(5, 1, tokens, heads, dim)
    beta, bias = normal(1, tokens, heads), normal(heads * dim, dtype=torch.float32) / 2 - 5
    states = normal(3, len(_OFFSETS), heads, dim, dim, dtype=kind.state_dtype)
    states /= 32  # so that one token's write shows beside the state
    indices = {"cu_seqlens": _BOUNDS, "checkpoint_offsets": _OFFSETS, "state_indices": _DECODE_ROWS}
    return {
        "q": q,
        "k": k,
        "v": v,
        "mixed_qkv": torch.cat([q, k, v], dim=2)[0].flatten(1),
        "g": g,
        "raw_g": g,
        "beta": beta,
        "raw_beta": beta,
        "dt_bias": bias,
        "g_bias": bias,
        **dict(zip(("initial_state", "final_state", "checkpoint_state"), states, strict=True)),
        **{key: torch.tensor(values).int().to(kind.device) for key, values in indices.items()},
        "A_log": normal(heads, dtype=torch.float32) / 4,
        "lower_bound": kind.lower_bound,
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": True,
        "out": out,
    }
