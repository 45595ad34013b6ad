"""Our prefill and decode ops, called as transformers calls its own delta rule."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright import GATED_DELTA_MAX_HEAD_DIM, chunk_gated_delta_rule, recurrent_gated_delta_rule
from tilewright._runtime.checks import HALF_DTYPES
from tilewright.integrations._compatibility import (
    Decline,
    Incompatible,
    mentioned_names,
    named_parameters,
    refuse,
    require_close,
)
from tilewright.integrations.transformers._packing import STARTS
from tilewright.integrations.transformers._patch import common_obstacle
from tilewright.integrations.transformers._rebind import reference

_OPERANDS = ["query", "key", "value", "g", "beta"]
_OPTIONS = ["initial_state", "output_final_state", "use_qk_l2norm_in_kernel"]
_SERVED = [*_OPERANDS, *_OPTIONS, "cu_seqlens"]


class DeltaRule:
    """Stands in for `original`, transformers' chunked or recurrent rule.

    `caller` passes on all that the model was given, such as `use_cache`, and transformers' rule
    drops what it does not name. A call with a keyword that either names, and we do not, goes to it.
    """

    def __init__(
        self, original: Any, caller: Callable[..., Any], backend: str | None, decline: Decline
    ) -> None:
        self._original = original
        self._backend = backend
        self._decline = decline
        mentioned = mentioned_names(reference(original)) | mentioned_names(caller)
        self._unknown = sorted(mentioned.difference(_SERVED))

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        given = dict(zip(_OPERANDS, args, strict=False))
        given.update({name: kwargs[name] for name in _SERVED if name in kwargs})
        unknown = [name for name in kwargs if name in self._unknown]
        if unknown or len(args) > len(_OPERANDS):
            obstacle: str | None = f"its rule is given {', '.join(unknown) or 'more arguments'}"
        else:
            obstacle = _obstacle(given)
        if obstacle:
            self._decline(obstacle)
            return self._original(*args, **kwargs)
        if STARTS in kwargs:  # an infinite decay clears the state
            given["g"] = given["g"].masked_fill(kwargs[STARTS][..., None], -torch.inf)
        return self._run(**given)

    def _run(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        inputs = [_aligned(query), _aligned(key), _aligned(value), g, beta]
        options: dict[str, Any] = {
            "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel,
            "backend": self._backend,
        }
        if cu_seqlens is not None:  # the bounds run on from row to row
            inputs = [tensor.flatten(0, 1).unsqueeze(0) for tensor in inputs]
        q, k, v, g, beta = inputs
        if initial_state is not None and q.shape[1] == 1:
            state = initial_state.clone()  # a cache that can be rolled back still needs the old one
            o = recurrent_gated_delta_rule(q, k, v, g, beta, state, **options)
            return o, state if output_final_state else None
        o, final_state = chunk_gated_delta_rule(
            q,
            k,
            v,
            g,
            beta,
            None,
            initial_state,
            output_final_state,
            cu_seqlens=cu_seqlens,
            **options,
        )
        return o.view(value.shape), final_state


def require_same_rule(original: Any, caller: Callable[..., Any], tokens: int) -> None:
    """Holds transformers' rule to the parameters and the results of ours."""
    theirs, ours = reference(original), DeltaRule(original, caller, "torch", refuse)
    name, parameters = theirs.__name__, named_parameters(theirs)
    if parameters[: len(_OPERANDS)] != _OPERANDS or not set(_OPTIONS) <= set(parameters):
        raise Incompatible(f"{name} takes ({', '.join(parameters)})")

    fp32: dict[str, Any] = {"dtype": torch.float32}
    q, k = torch.randn(2, 2, tokens, 2, 8, **fp32) / 3
    q[0, 0] /= 1000  # so that the norm's epsilon shows
    v = torch.randn(2, tokens, 2, 12, **fp32)
    decay, beta = torch.rand(2, 2, tokens, 2, **fp32)
    state, inputs = torch.randn(2, 2, 8, 12, **fp32), (q, k, v, -decay, beta)
    options = dict(zip(_OPTIONS, (state, True, True), strict=True))
    results = zip(ours(*inputs, **options), theirs(*inputs, **options), strict=True)
    for part, (got, expected) in zip(("output", "state"), results, strict=True):
        assert got is not None
        require_close(f"the {part} of {name}", got, expected)
    bare = {"initial_state": None, "output_final_state": False}
    got, expected = ours(*inputs, **bare)[0], theirs(*inputs, **bare)[0]
    require_close(f"the output of {name} by default", got, expected)


def _obstacle(given: dict[str, Any]) -> str | None:
    q, k, v, g, beta = (given[name] for name in _OPERANDS)
    state = given.get("initial_state")
    if q.dtype not in (*HALF_DTYPES, torch.float32):
        return f"it runs in {q.dtype}"
    if not q.dtype == k.dtype == v.dtype or not {g.dtype, beta.dtype} <= {q.dtype, torch.float32}:
        return "it mixes dtypes"
    if max(q.shape[-1], v.shape[-1]) > GATED_DELTA_MAX_HEAD_DIM:
        return f"it has heads larger than {GATED_DELTA_MAX_HEAD_DIM}"
    if state is not None and state.dtype != torch.float32:
        return "its cached state is not fp32"
    if state is not None and given.get("cu_seqlens") is not None:
        return "its packed batch continues from a cache"
    return common_obstacle(q, k, v, g, beta, state)


def _aligned(heads: Tensor) -> Tensor:
    """Rows that the kernels can load as vectors. The convolution leaves tokens innermost."""
    if heads.stride(-1) != 1:
        heads = heads.contiguous()
    # Even an axis of one needs an aligned stride.
    return heads.squeeze(1).unsqueeze(1) if heads.shape[1] == 1 else heads
