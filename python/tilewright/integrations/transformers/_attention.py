"""Attention layers, whose `q_norm` and `k_norm` wait for the rotation and are fused with it."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from tilewright.integrations._compatibility import (
    Decline,
    Incompatible,
    mentioned_names,
    named_parameters,
    refuse,
    require_close,
)
from tilewright.integrations._rebind import rebind
from tilewright.integrations.transformers._patch import Patch
from tilewright.integrations.transformers._rotation import PLAIN, DeferredNorm, NormStyle, Rotation

_ROTATE = "apply_rotary_pos_emb"
_DEFERRED = {"q_norm": "_deferred_q_norm", "k_norm": "_deferred_k_norm"}

# Those known not to act between the norms and the rotation. The trial cannot vouch for others.
_KNOWN_ARGUMENTS = {
    "hidden_states",
    "position_embeddings",
    "attention_mask",
    "past_key_values",
    "cache",
}
_TRIAL_CONFIG = {
    "hidden_size": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 0.2,  # large enough to show
    "_attn_implementation": "eager",
}
_TRIAL_TOKENS = (2, 6)


class Style(NamedTuple):
    """How a model's attention differs from Qwen3's. The trial fails if this is not true of it."""

    norm: NormStyle = PLAIN
    rotary: str = "RotaryEmbedding"  # takes the place of "Attention" in the name of its class
    mrope: bool = False  # a token has three positions
    rope_by_layer_type: bool = False


class Attention(Patch):
    def __init__(self, style: Style, *common: Any) -> None:
        self._style = style
        super().__init__(*common)

    def __reduce__(self) -> tuple[Any, ...]:
        kind, common = super().__reduce__()
        return kind, (self._style, *common)

    def _prepare(self) -> None:
        twin, inputs = self._small_twin()
        self._norm_type = type(twin.q_norm)
        self._parameters = named_parameters(self.original)[1:]
        self._unknown = sorted(mentioned_names(self.original) - _KNOWN_ARGUMENTS)
        self._forward = self._fused(self.backend, self.decline)

        vars(twin).update(self.attributes(twin))
        ours = self._fused("torch", refuse)(twin, **inputs)[0]
        require_close("its output", ours, self.original(twin, **inputs)[0])

    def forward(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        for name, value in (*zip(self._parameters, args, strict=False), *kwargs.items()):
            if value is not None and name in self._unknown:
                self.decline(f"it is given {name}, an argument that we do not know")
                return self.original(layer, *args, **kwargs)
        return self._forward(layer, *args, **kwargs)

    def attributes(self, layer: nn.Module) -> dict[str, object]:
        return {
            _DEFERRED["q_norm"]: partial(DeferredNorm, layer, "q_norm", "q_proj"),
            _DEFERRED["k_norm"]: partial(DeferredNorm, layer, "k_norm", "k_proj"),
        }

    def _fused(self, backend: str | None, decline: Decline) -> Callable[..., Any]:
        theirs = self.lookup(_ROTATE)
        rotation = Rotation(theirs, self._norm_type, self._style.norm, backend, decline)
        return rebind(self.original, {_ROTATE: rotation}, _DEFERRED)

    def _small_twin(self) -> tuple[Any, dict[str, Any]]:
        """A narrow fp16 layer with the model's heads and RoPE, and the arguments of a call."""
        config = copy.deepcopy(self.config)
        if not getattr(config, "head_dim", None):
            config.head_dim = config.hidden_size // config.num_attention_heads
        for name, value in _TRIAL_CONFIG.items():
            setattr(config, name, value)
        twin = self.kind(config, 0).half().eval()
        if not all(hasattr(twin, norm) for norm in _DEFERRED):
            raise Incompatible("it has no q_norm and k_norm")
        for norm in (twin.q_norm, twin.k_norm):
            norm.weight += 0.3 * torch.randn_like(norm.weight)

        x = torch.randn(*_TRIAL_TOKENS, config.hidden_size, dtype=torch.float16)
        style = self._style
        positions = torch.randint(64, (3, *_TRIAL_TOKENS) if style.mrope else _TRIAL_TOKENS)
        rotary = self.lookup(self.kind.__name__.replace("Attention", style.rotary))(config)
        angles = rotary(x, positions, *[twin.layer_type] if style.rope_by_layer_type else [])
        return twin, {"hidden_states": x, "position_embeddings": angles, "attention_mask": None}
