"""Finds the kernels that a loaded model's Kimi layers call, and puts ours in their place.

The layers' convolution, norm, metadata and choice of a path stay vLLM's, whatever its release.
"""

import importlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from tilewright.integrations._compatibility import Incompatible, named_parameters
from tilewright.integrations.vllm._kda import kernels
from tilewright.integrations.vllm._kda.trial import Kernel, Kind, require_same_kernel
from tilewright.integrations.vllm._limits import off_hopper
from tilewright.integrations.vllm._report import report

_LAYERS = {"KimiGatedDeltaNetAttention", "KimiK3DeltaAttention"}
_PACKAGE = "vllm.models.kimi_k3.nvidia.ops.third_party.kda"  # they import from it in every call
_PREFILLS: dict[str, Kernel] = {
    "triton": kernels.chunk_kda_with_fused_gate,
    "flashkda": kernels._flashkda_prefill,
}

Patch = Callable[[object, str, object], None]  # `setattr`, with its undoing


class _StandIn:
    """Serves the kinds of call that have passed a trial. Any other goes to vLLM's kernel."""

    def __init__(self, ours: Kernel, theirs: Kernel) -> None:
        self._ours, self._theirs = ours, theirs
        self._keywords = {*named_parameters(theirs)}
        self._passed: set[Kind] = set()

    def admit(self, kind: Kind) -> None:
        if kind not in self._passed:
            require_same_kernel(self._ours, self._theirs, kind)
            self._passed.add(kind)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args or not kwargs.keys() <= self._keywords:
            unknown = ", ".join(sorted(kwargs.keys() - self._keywords)) or "arguments by position"
            report.warn_once(f"calls of {self._ours.__name__}", f"they pass {unknown}")
        elif Kind.of_call(kwargs) in self._passed:
            return self._ours(**kwargs)
        return self._theirs(*args, **kwargs)


def adopt(model: nn.Module, patch: Patch) -> None:
    """Notes in each layer's `tilewright_kda` why each of its parts stays with vLLM, if it does."""
    verdicts: dict[object, dict[str, str | None]] = {}
    for layer in model.modules():
        if any(kind.__name__ in _LAYERS for kind in type(layer).__mro__):
            if type(layer) not in verdicts:  # a model's layers are alike
                verdicts[type(layer)] = dict(_judge(layer, patch))
            vars(layer)["tilewright_kda"] = verdicts[type(layer)]


def _judge(layer: Any, patch: Patch) -> Iterator[tuple[str, str | None]]:
    from vllm import envs

    if envs.VLLM_BATCH_INVARIANT:
        yield "KDA", "in batch-invariant mode, a prompt's bits must not depend on its chunks"
        return

    def serve(part: str, ours: Kernel) -> str | None:
        return report.obstacle_to(part, lambda: _replace(layer, ours, patch))

    part, backend = "KDA's prefill", getattr(layer, "kda_prefill_backend", "triton")
    if backend in _PREFILLS:
        yield part, serve(part, _PREFILLS[backend])
    else:
        yield part, f"its back end is {backend}"

    part = "KDA's decode"
    if getattr(layer, "kda_decode_backend", "triton") == "triton":
        yield part, serve(part, kernels.fused_recurrent_kda_packed_decode)
    else:
        yield part, "vLLM has one kernel for its convolution, rule and norm"

    if getattr(layer, "num_spec", 0):
        yield "KDA's draft tokens", "we keep no state for each draft"


def _replace(layer: Any, ours: Kernel, patch: Patch) -> None:
    name, kind, caller = ours.__name__, Kind.of_layer(layer), inspect.unwrap(type(layer)._forward)
    if why := off_hopper(kind.device):
        raise Incompatible(why)
    if name not in caller.__code__.co_names:
        raise Incompatible(f"{type(layer).__name__} does not call {name}")
    owner = importlib.import_module(caller.__module__ if name in caller.__globals__ else _PACKAGE)
    current = getattr(owner, name)
    stand_in = current if isinstance(current, _StandIn) else _StandIn(ours, current)
    stand_in.admit(kind)
    if stand_in is not current:
        patch(owner, name, stand_in)
