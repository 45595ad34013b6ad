"""Compares a small layer of linear attention with transformers', through the life of a cache."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.integrations._compatibility import (
    Incompatible,
    mentioned_names,
    named_parameters,
    require_close,
)
from tilewright.integrations._rebind import rebind
from tilewright.integrations.transformers._reference import reference

Forward = Callable[..., Any]
Helpers = Mapping[str, Forward]

_CONVOLUTION = {"weight", "bias", "activation", "tilewright_call"}  # the last is for the rule
_RULE = {
    "g",
    "beta",
    "initial_state",
    "output_final_state",
    "use_qk_l2norm_in_kernel",
    "cu_seqlens",
}
# What an optional package or the Hub may run in their place, with the keywords that we follow.
_HELPERS = {
    "causal_conv1d_forward": _CONVOLUTION,
    "causal_conv1d_fn": _CONVOLUTION,
    "causal_conv1d_update": _CONVOLUTION,
    "chunk_kimi_delta_attention": _RULE,
    "recurrent_kimi_delta_attention": _RULE,
    "torch_chunk_gated_delta_rule": _RULE,
    "torch_recurrent_gated_delta_rule": _RULE,
}
_TRIAL_CONFIG = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "layer_types": ["linear_attention"],
    "rms_norm_eps": 0.01,  # large enough to show
}


def helpers_in_pytorch(function: Any) -> tuple[Helpers, set[str]]:
    """Those that it calls, with no optional package, and the keywords that it or they may heed."""
    inner = inspect.unwrap(function)
    helpers, heeded = {}, {"seq_idx"} | mentioned_names(function)  # the package's convolution
    for name in _HELPERS.keys() & {*inner.__code__.co_names}:
        helper = reference(inner.__globals__[name])
        its_helpers, its_keywords = helpers_in_pytorch(helper)
        helpers[name] = partial(_call, name, rebind(helper, its_helpers))
        heeded |= its_keywords
    return helpers, heeded


def _call(name: str, helper: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """A package may heed a keyword that PyTorch's version drops, which no result would show."""
    if unknown := sorted(kwargs.keys() - _HELPERS[name]):
        raise Incompatible(f"{name} is given {', '.join(unknown)}")
    return helper(*args, **kwargs)


def small_twin(kind: Any, config: Any, sizes: dict[str, int]) -> tuple[Any, Callable[[], Any]]:
    """A narrow fp32 layer that forgets slowly, and a maker of its caches."""
    from transformers import DynamicCache

    if config is None:
        raise Incompatible("no module around it has a config")
    config = copy.deepcopy(config)
    for name, value in (_TRIAL_CONFIG | sizes).items():
        setattr(config, name, value)
    twin = kind(config, 0).float().eval()
    for name, weight in twin.named_parameters():
        weight.normal_(mean=-2 if name.endswith("A_log") else 0, std=0.4)
    return twin, partial(DynamicCache, config=config)


def require_same_layer(
    twin: Any, new_cache: Callable[[], Any], ours: Forward, theirs: Forward
) -> None:
    x = torch.randn(2, 16, twin.hidden_size, dtype=torch.float32)
    x[0, 0] /= 1000  # so that the L2 norm's epsilon shows
    lives = (_life(partial(forward, twin), x, new_cache()) for forward in (ours, theirs))
    for (our_part, got), (what, expected) in zip(*lives, strict=True):
        if what != our_part:
            raise Incompatible(f"we know nothing of {what}")
        require_close(what, got, expected)


def _life(layer: Forward, x: Tensor, cache: Any) -> Iterator[tuple[str, Tensor]]:
    prompt, token, more, guesses, last = x.split([5, 1, 4, 3, 3], dim=1)
    mask = torch.tensor([[1, 1, 1, 0, 1], [0, 0, 1, 1, 1]], dtype=torch.bool)
    yield "its output with no cache", layer(prompt)
    yield "its prefill", layer(prompt, cache, mask)[mask]
    yield "its cached step", layer(token, cache)
    yield "its prefill after a cache", layer(more, cache)
    own = cache.layers[0]
    for name, value in vars(own).items():  # the states, and any count of tokens
        for tensor in value.values() if isinstance(value, dict) else [value]:
            if isinstance(tensor, Tensor):
                yield f"its cache's {name}", torch.atleast_1d(tensor)

    own.activate_past_recording(*[2] * bool(named_parameters(own.activate_past_recording)))
    yield "its output as the cache records", layer(guesses, cache)
    cache.crop(-1)
    yield "its output after a rollback", layer(last, cache)
