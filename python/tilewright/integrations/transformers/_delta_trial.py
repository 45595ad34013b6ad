"""Compares our delta net with transformers', on a small layer through the life of a cache."""

import copy
import inspect
from collections.abc import Callable, Iterator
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
    "causal_conv1d_forward": {"activation"},
    "causal_conv1d_fn": {"activation"},
    "causal_conv1d_update": {"activation"},
    "torch_chunk_gated_delta_rule": _RULE,
    "torch_recurrent_gated_delta_rule": _RULE,
}
_TRIAL_CONFIG = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "layer_types": ["linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "rms_norm_eps": 0.01,  # large enough to show
}


def in_pytorch(function: Any) -> tuple[Forward, set[str]]:
    """A copy that calls no optional package, and the keywords that it may heed or pass on."""
    inner = inspect.unwrap(function)
    helpers, heeded = {}, {"seq_idx"} | mentioned_names(function)  # the package's convolution
    for name in _HELPERS.keys() & {*inner.__code__.co_names}:
        helper, its_own = in_pytorch(reference(inner.__globals__[name]))
        helpers[name] = partial(_call, name, helper)
        heeded |= its_own
    return rebind(function, helpers), heeded


def _call(name: str, helper: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """A package may heed a keyword that PyTorch's version drops, which no result would show."""
    if unknown := sorted(kwargs.keys() - _HELPERS[name]):
        raise Incompatible(f"{name} is given {', '.join(unknown)}")
    return helper(*args, **kwargs)


def small_twin(kind: Any, config: Any) -> tuple[Any, Callable[[], Any]]:
    """A narrow fp32 layer that forgets slowly, and a maker of its caches."""
    from transformers import DynamicCache

    if config is None:
        raise Incompatible("no module around it has a config")
    config = copy.deepcopy(config)
    for name, value in _TRIAL_CONFIG.items():
        setattr(config, name, value)
    twin = kind(config, 0).float().eval()
    for weight in twin.parameters():
        weight.normal_(std=0.4)
    twin.A_log -= 2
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
    mask = torch.arange(5) >= torch.tensor([[0], [2]])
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
