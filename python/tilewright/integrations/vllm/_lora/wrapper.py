"""The class that vLLM builds as its punica wrapper, and its trial against vLLM's own."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.config import LoRAConfig
from vllm.lora.layers import LoRAMapping
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname

from tilewright.integrations._compatibility import Incompatible, named_parameters
from tilewright.integrations.vllm._lora import layers
from tilewright.integrations.vllm._lora.punica import PER_TOKEN, Punica
from tilewright.integrations.vllm._trial import Normal, require_close

# The plug-in patches the platform object, so its class still names vLLM's own wrapper.
_Replaced = resolve_obj_by_qualname(type(current_platform).get_punica_wrapper())

_ID_OF_SLOT = [7, None, 3, 9]
_TOKEN_IDS, _SAMPLE_IDS = (3, 3, 0, 7, 9, 9, 0, 3), (9, 0, 7)
_RANK, _K, _WIDTHS, _VOCABULARY = 16, 64, (32, 32), 100


class TilewrightPunicaWrapper(Punica, _Replaced):  # type: ignore[misc,valid-type]
    pass


def require_compatible(device: torch.device) -> None:
    """Raises unless this release calls its wrapper as we expect, and gets what we give."""
    for method in layers.SERVED:
        ours, theirs = (named_parameters(getattr(kind, method)) for kind in (Punica, _Replaced))
        theirs = [name for name in theirs if name != "buffer"]  # which vLLM itself refuses
        if theirs != ours[: len(theirs)]:
            raise Incompatible(f"{method} takes ({', '.join(theirs[1:])})")
    layers.require_known_keywords()
    expected = _outcome(_Replaced, device)
    for what, got in _outcome(TilewrightPunicaWrapper, device).items():
        require_close(what, got, expected[what])


@functools.cache
def _weights(device: torch.device) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """They are never freed, since vLLM's kernels remember weights by their address."""
    normal, slots = Normal(device, torch.float16), len(_ID_OF_SLOT)
    a = tuple(normal(slots, 1, _RANK, _K) / 8 for _ in _WIDTHS)
    return a, tuple(normal(slots, 1, width, _RANK) / 2 for width in _WIDTHS)


def _outcome(kind: Any, device: torch.device) -> dict[str, Tensor]:
    """What each method that we replace leaves behind, on one small step."""
    tokens, samples, slots = len(_TOKEN_IDS), len(_SAMPLE_IDS), len(_ID_OF_SLOT)
    config = LoRAConfig(max_lora_rank=_RANK, max_loras=slots, lora_dtype=torch.float16)
    wrapper = kind(tokens, tokens, device, lora_config=config)
    mapping = LoRAMapping(_TOKEN_IDS, _SAMPLE_IDS)
    wrapper.update_metadata(mapping, _ID_OF_SLOT, slots + 1, _VOCABULARY)

    normal, (a, b) = Normal(device, torch.float16), _weights(device)
    x = normal(tokens, _K)
    hidden = x.new_zeros(len(a), tokens, _RANK, dtype=torch.float32)
    linear, expanded = normal(2, tokens, sum(_WIDTHS))
    embedded, logits = normal(tokens, _WIDTHS[0]), normal(samples, _WIDTHS[0])
    wrapper.add_shrink(hidden, x, a, 0.5)
    wrapper.add_expand(expanded, hidden, b, _WIDTHS)
    wrapper.add_lora_linear(linear, x, a, b, 0.5, _WIDTHS)
    wrapper.add_lora_embedding(embedded, normal(tokens, _RANK), b[0])
    wrapper.add_lora_logits(logits, x[:samples], a[0], b[0], 0.5)
    return {
        **{name: getattr(wrapper, name) for name in PER_TOKEN.values()},
        "indices_len": torch.tensor(wrapper.indices_len),
        "add_shrink": hidden,
        "add_expand": expanded,
        "add_lora_linear": linear,
        "add_lora_embedding": embedded,
        "add_lora_logits": logits,
    }
