"""Finds the samples that are packed into a row, and keeps them apart in the short convolution."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from tilewright.integrations._obstacles import in_a_graph

BOUNDS = "cu_seq_lens_q"
STARTS = "tilewright_sample_starts"  # the keyword of a bool [B, T], in place of bounds
_OVERRULE_POSITIONS = ("cache", "past_key_values", BOUNDS)


def watch_positions(model: nn.Module) -> None:
    """A delta net is not given the positions, so its model must turn them into bounds."""
    model.register_forward_pre_hook(_add_bounds, with_kwargs=True)


def unwatch_positions(model: nn.Module) -> None:
    for key, hook in list(model._forward_pre_hooks.items()):
        if hook is _add_bounds:
            del model._forward_pre_hooks[key], model._forward_pre_hooks_with_kwargs[key]


def _add_bounds(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Where attention starts a sample at each jump of the positions, so must a delta net."""
    positions = kwargs.get("position_ids")
    if positions is None:
        return None
    if len(args) > 1 or any(kwargs.get(name) is not None for name in _OVERRULE_POSITIONS):
        return None
    if positions.dim() == 3 and len(positions) == 4:  # those of the text, then three for RoPE
        positions = positions[0]
    if positions.dim() != 2:
        return None

    inputs = (*args, kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
    batch = next(len(tensor) for tensor in inputs if tensor is not None)
    if not _attention_follows_positions(model.config, batch, kwargs) or _needs_gradients(model):
        return None
    breaks = positions.diff(dim=1) != 1
    starts = pad(breaks.expand(batch, -1), (1, 0), value=True)
    if in_a_graph(positions):  # the samples cannot be counted
        return args, kwargs | {STARTS: starts}
    if not breaks.any():
        return None
    bounds = pad(starts.flatten(), (0, 1), value=True).nonzero().flatten().int()
    return args, kwargs | {BOUNDS: bounds}


def _attention_follows_positions(config: Any, batch: int, kwargs: dict[str, Any]) -> bool:
    """It does with no mask and no cache. Flash attention does in any lone row with no padding."""
    mask, use_cache = kwargs.get("attention_mask"), kwargs.get("use_cache")
    if batch == 1 and "flash" in config._attn_implementation:
        return mask is None or (isinstance(mask, Tensor) and bool(mask.all()))
    return mask is None and not (config.use_cache if use_cache is None else use_cache)


def _needs_gradients(model: nn.Module) -> bool:
    return torch.is_grad_enabled() and any(weight.requires_grad for weight in model.parameters())


def convolve_apart(x: Tensor, weight: Tensor, starts: Tensor) -> Tensor:
    """The causal convolution of `x` [B, T, channels], in which no tap reaches past a start."""
    length, taps = x.shape[1], weight.shape[1]
    mixed, earlier = x.float() * weight[:, -1], x
    for back in range(1, taps):
        earlier = pad(earlier, (0, 0, 1, 0))[:, :length].masked_fill(starts[..., None], 0)
        mixed = mixed + earlier.float() * weight[:, -1 - back]
    return mixed.to(x.dtype)
