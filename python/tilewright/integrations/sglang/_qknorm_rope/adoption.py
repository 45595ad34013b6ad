"""Decides which attention layers we serve, and compares one of each kind with SGLang's."""

from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from sglang.kernels.ops.attention.rope import FusedSetKVBufferArg
from sglang.srt.runtime_context import get_exec
from torch import Tensor, nn

from tilewright.integrations._compatibility import named_parameters, require_signature
from tilewright.integrations._patches import Patches
from tilewright.integrations._report import Part
from tilewright.integrations._trial import Normal, Trials, altered, require_close
from tilewright.integrations.sglang import _layers
from tilewright.integrations.sglang._qknorm_rope.models import FAMILIES, LEFT, Family
from tilewright.integrations.sglang._qknorm_rope.rotation import WEIGHT_OFFSETS
from tilewright.integrations.sglang._report import report

_PART = "QK-norm + RoPE"
_TOKENS = 16
# Those that are no more than a table.
_ROPES = (
    *("RotaryEmbedding", "YaRNScalingRotaryEmbedding"),
    *("MRotaryEmbedding", "YaRNScalingMRotaryEmbedding"),
)


def adopt(model: nn.Module, patches: Patches) -> Iterator[Part]:
    trials = Trials(report)
    for layer, family in _layers.find(model, FAMILIES):
        kind = type(layer), layer.rotary_emb, layer.q_size, layer.kv_size
        why = _obstacle(layer) or trials.obstacle(_PART, kind, partial(_try, layer, family))
        if not why:
            family.serve(layer)
        yield _PART, why
    yield from ((_PART, why) for _, why in _layers.find(model, LEFT))


def _obstacle(layer: Any) -> str | None:
    flags, norms = get_exec(), (layer.q_norm, layer.k_norm)
    if why := _layers.obstacle(layer.q_norm.weight.device):
        return why
    if flags.kernel.enable_fused_qk_norm_rope is not None:
        return "you chose with --enable-fused-qk-norm-rope"
    graphs = flags.graph.cuda_graph_config
    if graphs and graphs.prefill.tc_compiler == "inductor":
        return "Inductor is to fuse it"
    if (rope := type(layer.rotary_emb).__name__) not in _ROPES:
        return f"it has a {rope}"
    kinds = {(type(norm).__name__, norm.variance_epsilon) for norm in norms}
    if len(kinds) > 1 or kinds.pop()[0] not in WEIGHT_OFFSETS:
        return "its norms are not two like RMS norms"
    return None


def _try(layer: Any, family: Family) -> None:
    require_signature(getattr(type(layer), family.method), named_parameters(family.ours))
    if family.rotates_in_attention:
        require_signature(FusedSetKVBufferArg, ("value", "k_buffer", "v_buffer", "cache_loc"))
    ours, theirs = _stand_in(layer), _stand_in(layer)
    family.serve(ours)
    for name, *pair in zip("qkvg", _results(ours, family), _results(theirs, family), strict=False):
        require_close(f"its {name}", *pair)


def _stand_in(layer: Any) -> Any:
    """The layer with random norms, and no projection."""
    q_norm, k_norm = deepcopy(layer.q_norm), deepcopy(layer.k_norm)
    normal = Normal(q_norm.weight.device, q_norm.weight.dtype)
    for norm in q_norm, k_norm:
        weight = norm.weight
        getattr(weight, "weight_loader", Tensor.copy_)(weight, normal(*weight.shape))
    children = {"q_norm": q_norm, "k_norm": k_norm, "attn": altered(layer.attn)}
    return altered(layer, qkv_proj=lambda x: (x, None), **children)


def _results(layer: Any, family: Family) -> list[Tensor]:
    """q, k, v and any gate, as attention gets them."""
    rope, weight = layer.rotary_emb, layer.q_norm.weight
    normal = Normal(weight.device, weight.dtype)
    gates = layer.q_size * getattr(layer, "attn_output_gate", False)
    qkv = normal(_TOKENS, layer.q_size + gates + 2 * layer.kv_size)
    shape = (3, _TOKENS) if getattr(rope, "mrope_section", None) else (_TOKENS,)
    shares = normal(*shape, dtype=torch.float32).sigmoid()
    positions = (shares * (len(rope.cos_sin_cache) - 1)).long()

    known = {"positions": positions, "qkv": qkv, "hidden_states": qkv, "forward_batch": None}
    method = getattr(layer, family.method)
    q, k, *others = method(*(known[name] for name in named_parameters(method)))
    if family.rotates_in_attention:
        q, k = layer.attn.rotary_emb(others.pop(), q, k)
    return [tensor for tensor in (q, k, *others) if tensor is not None]
