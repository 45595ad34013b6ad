"""Takes over RMS norms and gated activations, in batch-invariant mode.

Only where vLLM would launch a kernel of its own, which lets no GEMM start beside it. What Inductor
compiles is left alone, as it may be fused with its neighbours.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.platforms import current_platform

from tilewright import gated_activation, rms_norm
from tilewright._runtime.checks import HALF_DTYPES
from tilewright.integrations._compatibility import require_signature
from tilewright.integrations._obstacles import replaced
from tilewright.integrations._trial import Normal, Trials, altered, require_close
from tilewright.integrations.vllm._limits import has_own_kernel, not_16_bit, off_hopper
from tilewright.integrations.vllm._report import report

_NORM, _GATE = "the RMS norm", "the gated activation"
_PARTS = {RMSNorm: _NORM, SiluAndMul: _GATE, GeluAndMul: _GATE}
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
_TRIED_SHAPE = 20, 256

_Forward = Callable[..., Any]


def take_over(model: nn.Module) -> None:
    """Runs after the fusions, since a fused layer no longer calls its norms or its activation."""
    trials, absorbing = Trials(report), report.fused | report.products
    for name, layer in model.named_modules():
        part = _part(layer)
        if part and has_own_kernel(layer) and name.rpartition(".")[0] not in absorbing:
            if "tilewright_part" not in vars(layer):  # models share vLLM's activations
                vars(layer)["tilewright_part"] = part, _limit(layer) or _serve(layer, part, trials)
            if not layer.tilewright_part[1]:
                report.fused.add(name)


def _part(layer: Any) -> str | None:
    """A subclass may wrap `forward`, as those of vLLM's Transformers back end do."""
    for kind, part in _PARTS.items():
        if isinstance(layer, kind):
            methods = "forward_native", "forward_cuda"
            is_plain = all(getattr(type(layer), name) is getattr(kind, name) for name in methods)
            return part if is_plain else None
    return None


def _limit(layer: Any) -> str | None:
    if why := off_hopper(_device()) or not_16_bit():
        return why
    if replaced(layer):
        return "something else has replaced its forward"
    if isinstance(layer, RMSNorm):
        if not (layer.pass_weight and layer.pass_weight_add):
            return "it has no weight"
        if layer.weight.dtype != get_current_vllm_config().model_config.dtype:
            return f"its weight is {layer.weight.dtype}"
        if layer.variance_size_override is not None:
            return "its variance is of part of a row"
    return None


def _serve(layer: Any, part: str, trials: Trials) -> str | None:
    ours, trial = (_normalise, _try_norm) if part == _NORM else (_activate, _try_gate)
    kind = type(layer), getattr(layer, "approximate", None)
    if not (why := trials.obstacle(part, kind, partial(trial, layer))):
        layer._forward_method = partial(ours, layer, layer._forward_method)
    return why


def _normalise(layer: Any, theirs: _Forward, x: Tensor, residual: Tensor | None = None) -> Any:
    """With a residual it overwrites both, as vLLM's does."""
    weight, eps = layer.weight.data, layer.variance_epsilon
    if x.dtype != weight.dtype or (residual is not None and residual.dtype != weight.dtype):
        return theirs(x, residual)
    rows = _rows(x)
    if residual is None:
        return rms_norm(rows, weight, eps).view(x.shape)
    sums = _rows(residual)
    return rms_norm(rows, weight, eps, residual=sums, out=rows).view(x.shape), sums.view(x.shape)


def _activate(layer: Any, theirs: _Forward, x: Tensor) -> Any:
    if x.dtype not in HALF_DTYPES:
        return theirs(x)
    activation = "silu" if isinstance(layer, SiluAndMul) else _GELUS[layer.approximate]
    y = gated_activation(_rows(x), activation)
    return y.view(*x.shape[:-1], y.shape[1])


def _rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(-1, x.shape[-1])


def _try_norm(layer: Any) -> None:
    """With a weight of our own, as a dummy one would show nothing."""
    require_signature(layer.forward_cuda, ["x", "residual"])
    normal = _normal()
    x, residual, weight = normal(*_TRIED_SHAPE), normal(*_TRIED_SHAPE), normal(_TRIED_SHAPE[1])
    twin = altered(layer, weight=weight, hidden_size=len(weight))
    theirs = partial(layer._forward_method.__func__, twin)
    ours = partial(_normalise, twin, theirs)
    require_close("its result", ours(x), theirs(x))
    pairs = (forward(x.clone(), residual.clone()) for forward in (ours, theirs))
    for what, *results in zip(("its result", "its residual"), *pairs, strict=True):
        require_close(what, *results)


def _try_gate(layer: Any) -> None:
    require_signature(layer.forward_cuda, ["x"])
    x, theirs = _normal()(*_TRIED_SHAPE), layer._forward_method
    require_close("its result", _activate(layer, theirs, x), theirs(x))


def _normal() -> Normal:
    return Normal(_device(), get_current_vllm_config().model_config.dtype)


def _device() -> torch.device:
    return torch.empty(0, device=current_platform.device_type).device
