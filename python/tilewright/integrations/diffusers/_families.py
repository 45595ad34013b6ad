"""The attention processors that we serve, and how each spells its rotation."""

from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_WIDTH, _HEADS, _HEAD_DIM, _AXES = 32, 2, 16, [4, 6, 6]
_BATCH, _TEXT, _IMAGE, _GRID = 2, 3, 6, (1, 2, 3)

Sample = tuple[nn.Module, dict[str, Any]]  # a narrow layer, and the arguments of a call


class Family(NamedTuple):
    rotate: str  # the function that the processor calls
    options: Mapping[str, object]  # its keywords in that call
    cos_sin: Callable[[Any], tuple[Tensor, Tensor]]  # views of its angles, one column for a pair
    samples: Callable[[ModuleType], Iterator[Sample]]


def _repeated(angles: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    cos, sin = angles
    return cos[..., ::2], sin[..., ::2]


def _complex(angles: Tensor) -> tuple[Tensor, Tensor]:
    return angles.real, angles.imag


def _streams(**lengths: int) -> dict[str, Any]:
    return {name: torch.randn(_BATCH, n, _WIDTH).half() for name, n in lengths.items()}


def _flux_samples(flux: Any) -> Iterator[Sample]:
    angles = flux.FluxPosEmbed(100, _AXES)(torch.randint(64, (_TEXT + _IMAGE, len(_AXES))))
    blocks = {
        flux.FluxTransformerBlock: _streams(hidden_states=_IMAGE, encoder_hidden_states=_TEXT),
        flux.FluxSingleTransformerBlock: _streams(hidden_states=_TEXT + _IMAGE),
    }
    for block, streams in blocks.items():
        yield block(_WIDTH, _HEADS, _HEAD_DIM).attn, streams | {"image_rotary_emb": angles}


def _qwen_samples(qwen: Any) -> Iterator[Sample]:
    rope = qwen.QwenEmbedRope(100, _AXES, scale_rope=True)
    streams = _streams(hidden_states=_IMAGE, encoder_hidden_states=_TEXT)
    block = qwen.QwenImageTransformerBlock(_WIDTH, _HEADS, _HEAD_DIM)
    yield block.attn, streams | {"image_rotary_emb": rope(_GRID, max_txt_seq_len=_TEXT)}


# By name, so that no model is imported for our sake.
FAMILIES = {
    "FluxAttnProcessor": Family("apply_rotary_emb", {"sequence_dim": 1}, _repeated, _flux_samples),
    "QwenDoubleStreamAttnProcessor2_0": Family(
        "apply_rotary_emb_qwen", {"use_real": False}, _complex, _qwen_samples
    ),
}
