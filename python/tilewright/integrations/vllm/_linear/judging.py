"""Decides which of the kernels that vLLM gave its linear layers we take over, and notes why not."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import get_current_vllm_config

from tilewright.integrations._compatibility import Incompatible
from tilewright.integrations._trial import Normal, Trials, require_close
from tilewright.integrations.vllm._report import report

BACKEND = "cuda"  # nothing shows the GEMMs of our others to beat vLLM's
_FEW_ROWS, _COPIES = 20, 50

Apply = Callable[[Tensor, Tensor], Tensor]  # takes a layer's input and its bias

tried = Trials(report)


class Format(NamedTuple):
    name: str  # in the log
    key: str | None = None  # in vLLM's `linear_backend_per_quant`, if users can choose its kernel


def kernel_of(layer: nn.Module) -> Any:
    """None unless it is a quantised linear layer."""
    holders = (vars(layer).get(name) for name in ("quant_method", "scheme"))
    found = (getattr(one, name, None) for one in holders for name in ("fp8_linear", "kernel"))
    return next((kernel for kernel in found if hasattr(kernel, "apply_weights")), None)


def admits(
    kernel: Any, format: Format, limit: str | None, kind: object, trial: Callable[[], None]
) -> bool:
    """Unless the user's settings or a `limit` of ours rule it out, one layer of a kind is tried."""
    why = _chosen_by_user(format) or limit
    why = why or tried.obstacle(format.name, (type(kernel), repr(kind)), trial)
    kernel.tilewright_part = format.name, why
    return not why


def parts(layer: nn.Module) -> Iterator[tuple[str, str | None]]:
    """What a layer's product is, and why it stays with vLLM if it does."""
    if kernel := kernel_of(layer):
        unknown = "quantised products", f"it chose {type(kernel).__name__}"
        yield getattr(kernel, "tilewright_part", unknown)
    elif part := vars(layer).get("tilewright_part"):
        yield part


def served(model: nn.Module) -> set[str]:
    return {name for name, layer in model.named_modules() for _, why in parts(layer) if not why}


@torch.no_grad()
def require_same(
    kernel: Any, ours: Apply, theirs: Apply, shape: Sequence[int], device: torch.device
) -> None:
    """`shape` is the weight's, as [K, N]."""
    normal = Normal(device, get_current_vllm_config().model_config.dtype)
    few, bias = normal(_FEW_ROWS, shape[0]), normal(shape[1])
    # vLLM's kernel gets many rows only: for few, it would spend minutes compiling FlashInfer's.
    many = few.repeat(_COPIES, 1)
    bias *= theirs(many, 0 * bias).float().std()  # so that neither hides the other
    expected = theirs(many, bias)
    for x in few, many:
        try:
            got = ours(x, bias)
        except ValueError as refusal:  # as off Hopper
            raise Incompatible(str(refusal)) from refusal
        require_close(type(kernel).__name__, got, expected[: len(x)])


def _chosen_by_user(format: Format) -> str | None:
    if format.key is None:
        return None
    config = get_current_vllm_config().kernel_config
    backend = (config.linear_backend_per_quant or {}).get(format.key, config.linear_backend)
    if backend != "auto":
        return f"you chose the linear back end {backend}"
    if envs.VLLM_DISABLED_KERNELS:
        return "you chose its kernels with VLLM_DISABLED_KERNELS"
    return None
