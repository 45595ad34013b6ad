"""Finds the samples that are packed into a row, and keeps them apart in the short convolution."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

STARTS = "tilewright_sample_starts"  # the keyword of a bool [B, T], in place of bounds
_OVERRULE_POSITIONS = ("cache", "past_key_values", "cu_seq_lens_q")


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
    if torch.compiler.is_compiling() or _capturing(positions):  # the samples cannot be counted
        return args, kwargs | {STARTS: starts}
    if not breaks.any():
        return None
    bounds = pad(starts.flatten(), (0, 1), value=True).nonzero().flatten().int()
    return args, kwargs | {"cu_seq_lens_q": bounds}


def _attention_follows_positions(config: Any, batch: int, kwargs: dict[str, Any]) -> bool:
    """It does with no mask and no cache. Flash attention does in any lone row with no padding."""
    mask, use_cache = kwargs.get("attention_mask"), kwargs.get("use_cache")
    if batch == 1 and "flash" in config._attn_implementation:
        return mask is None or (isinstance(mask, Tensor) and bool(mask.all()))
    return mask is None and not (config.use_cache if use_cache is None else use_cache)


def _capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _needs_gradients(model: nn.Module) -> bool:
    return torch.is_grad_enabled() and any(weight.requires_grad for weight in model.parameters())


def sample_indices(bounds: Tensor, batch: int, length: int) -> Tensor:
    """Each token's sample [B, T], from bounds that run on from row to row. There is no sync."""
    tokens = torch.arange(batch * length, device=bounds.device, dtype=bounds.dtype)
    return torch.searchsorted(bounds, tokens, right=True).view(batch, length) - 1


def convolve_apart(
    convolve: Callable[..., Tensor],
    x: Tensor,
    weight: Tensor,
    *args: Any,
    seq_idx: Tensor,
    cu_seq_lens_q: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """`convolve` of `x` [B, channels, T], with a window of zeros put before each later sample."""
    batch, channels, length = x.shape
    gap = (weight.shape[-1] - 1) * kwargs.get("dilation", 1)
    # What a cache puts before a row belongs to its first sample.
    gaps = pad(seq_idx - seq_idx[:, :1], (length - seq_idx.shape[1], 0))
    places = torch.arange(length, device=x.device) + gap * gaps
    places = places.unsqueeze(1).expand_as(x)
    max_samples = length if cu_seq_lens_q is None else len(cu_seq_lens_q)
    spread = x.new_zeros(batch, channels, length + gap * max_samples).scatter(2, places, x)
    return convolve(spread, weight, *args, **kwargs).gather(2, places)
