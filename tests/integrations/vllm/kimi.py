"""Kimi's two layers of the real vLLM with random weights, and steps for them, on any device."""

from itertools import accumulate
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch.nn import functional
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointMetadata
from vllm.model_executor.layers.mamba.gdn import kimi_gdn_linear_attn as linear
from vllm.models.kimi_k3.nvidia import kda as k3
from vllm.models.kimi_k3.nvidia.kda_metadata import KimiK3KDAMetadata
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.utils import compute_causal_conv1d_metadata

from kernels.gated_delta_rule.kda_reference import kda

ROWS = 8
MODELS = {
    "linear": (linear.KimiGatedDeltaNetAttention, {}),
    "k3": (k3.KimiK3DeltaAttention, {"use_full_rank_gate": True, "gate_lower_bound": -5.0}),
}


class Piece(NamedTuple):
    """Tokens `start` to `stop` of a text, whose states are in `row`."""

    text: int
    start: int
    stop: int
    row: int
    checkpoint: tuple[int, int] = (0, 0)  # its offset and its row


def make_layer(model, engine, heads, dim, device="cpu"):
    kind, gate = MODELS[model]
    sizes = {"num_heads": heads, "head_dim": dim, "short_conv_kernel_size": 4}
    config = SimpleNamespace(
        hidden_size=64, hidden_act="silu", rms_norm_eps=1e-5, linear_attn_config=sizes | gate
    )
    engine.compilation_config.static_forward_context.clear()
    with set_default_torch_dtype(engine.model_config.dtype), torch.device(device):
        layer = kind(config, engine, "layers.0.self_attn")
    for shard in range(3):  # the loaders also fill the fused decode's copies
        layer.conv1d.weight.weight_loader(
            layer.conv1d.weight, torch.randn(heads * dim, 4) / 2, shard
        )
    layer.o_norm.weight.normal_(1, 0.2)
    layer.A_log.normal_(std=0.3)
    layer.dt_bias.normal_(-5, 0.5)
    if getattr(layer, "decode_norm_weight", None) is not None:
        layer.decode_norm_weight.copy_(layer.o_norm.weight)
    kinds = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
    layer.kv_cache = tuple(torch.randn(ROWS, *shape).to(device, dtype) for shape, dtype in kinds)
    return layer


def make_text(layer, tokens):
    """qkv, the decay's gate, the output's gate and beta."""
    widths = [n * layer.local_projection_size for n in (3, 1, 1)] + [layer.local_num_heads]
    return [torch.randn(tokens, n).to(layer.A_log.device, layer.model_config.dtype) for n in widths]


def describe(pieces, device):
    """The metadata of a step, whose decodes come first. K3's is also that of Kimi Linear."""
    lengths = [piece.stop - piece.start for piece in pieces]
    bounds, decodes = torch.tensor([0, *accumulate(lengths)]).int(), lengths.count(1)
    counts = len(pieces) - decodes, sum(lengths) - decodes, decodes, decodes, 0, 0, sum(lengths)
    step = KimiK3KDAMetadata(*counts, non_spec_query_start_loc=bounds.to(device))
    step.non_spec_state_indices_tensor = torch.tensor([p.row for p in pieces]).int().to(device)
    if step.num_prefills:
        step.has_initial_state = torch.tensor([p.start > 0 for p in pieces], device=device)
        blocks = compute_causal_conv1d_metadata(bounds, device=device)
        step.nums_dict, step.batch_ptr, step.token_chunk_offset_ptr = blocks
    offsets, rows = torch.tensor([piece.checkpoint for piece in pieces]).int().T.contiguous()
    if offsets.any():
        step.checkpoint = MambaPrefillCheckpointMetadata(
            offsets.to(device), rows.to(device), offsets=offsets.tolist(), query_lens=lengths
        )
    return step


def run(layer, texts, pieces, step=None):
    """The outputs of each piece."""
    parts = [[tensor[p.start : p.stop] for tensor in texts[p.text]] for p in pieces]
    qkv, g, z, beta = map(torch.cat, zip(*parts, strict=True))
    g, z = (gate.unflatten(1, (-1, layer.head_dim)) for gate in (g, z))
    out = torch.full_like(g[None], torch.nan)
    steps = {layer.prefix: step or describe(pieces, qkv.device)}
    with override_forward_context(ForwardContext({}, steps, {})):
        layer._forward(mixed_qkv=qkv, g1=g[None], g2=z, beta=beta[None], core_attn_out=out)
    return out[0].split([piece.stop - piece.start for piece in pieces])


def expected_outputs(layer, text):
    """Of a whole text, token by token in fp64."""
    qkv, g, z, beta = (tensor.double() for tensor in text)
    heads, weight = (layer.local_num_heads, layer.head_dim), layer.conv1d.weight.double()
    mixed = torch.conv1d(functional.pad(qkv.T, (3, 0)), weight, groups=len(weight)).T
    q, k, v = functional.silu(mixed).unflatten(1, (3, *heads))[None].unbind(2)
    gates = g.unflatten(1, heads)[None], layer.A_log, layer.dt_bias, layer.gate_lower_bound
    (o,), _ = kda(*gates, q=q, k=k, v=v, beta=beta[None].sigmoid(), use_qk_l2norm_in_kernel=True)
    o = functional.rms_norm(o, heads[1:], eps=layer.o_norm.eps)
    return o * layer.o_norm.weight * z.unflatten(1, heads).sigmoid()
