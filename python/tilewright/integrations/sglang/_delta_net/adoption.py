"""Decides which batches of which layers we serve.

A trial needs SGLang's attention back end, so it waits until that is built. Graphs come later still.
"""

from collections.abc import Hashable, Iterator
from functools import partial, wraps
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, check_cuda_graph_backend
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_exec, get_spec
from torch import nn

from tilewright.integrations._patches import Patches
from tilewright.integrations._report import Part
from tilewright.integrations.sglang import _layers
from tilewright.integrations.sglang._delta_net import trial
from tilewright.integrations.sglang._delta_net.layer import LAYOUTS, serve
from tilewright.integrations.sglang._report import report

_HEAD_DIM, _TAPS = 128, 4


def adopt(model: nn.Module, patches: Patches) -> Iterator[Part]:
    for layer, _ in _layers.find(model, LAYOUTS):
        if "init_attention_backends" not in patches.names:
            _watch_for_backends(patches)
        why = _obstacle(layer)
        yield "the delta net's decode", why or _obstacle_to_decode()
        yield "the delta net's prefill", why or _obstacle_to_prefill()
        if get_spec().speculative_algorithm:
            yield "the delta net's drafts", "it verifies them in place of decodes, in its own pools"


def _watch_for_backends(patches: Patches) -> None:
    original = ModelRunner.init_attention_backends

    @wraps(original)
    def init_attention_backends(runner: Any, *args: Any, **kwargs: Any) -> None:
        original(runner, *args, **kwargs)
        with runner.model_context():
            report.obstacle_to("the delta net", partial(_take_over, runner))

    patches.patch(ModelRunner, "init_attention_backends", init_attention_backends)


def _take_over(runner: Any) -> None:
    """One layer of each kind is tried, and none is served unless all of those pass."""
    modes = [] if _obstacle_to_decode() else [ForwardMode.DECODE]
    modes += [] if _obstacle_to_prefill() else [ForwardMode.EXTEND, ForwardMode.MIXED]
    layers = [pair for pair in _layers.find(runner.model, LAYOUTS) if not _obstacle(pair[0])]
    kinds: dict[Hashable, Any] = {(type(p[0]), p[0].attn.conv_weights.shape): p for p in layers}
    for layer, split in kinds.values():
        trial.require_same_results(layer, split, modes, runner.attn_backend)
    for layer, split in layers:
        serve(layer, split, modes)


def _obstacle(layer: Any) -> str | None:
    attention, flags = layer.attn, get_exec().mamba
    weight = attention.conv_weights
    if why := _layers.obstacle(weight.device):
        return why
    if flags.enable_linear_replayssm or flags.enable_linear_replayssm_spec:
        return "it keeps further states for ReplaySSM"
    if get_exec().overlap.enable_two_batch_overlap:
        return "two batches overlap"
    if weight.dtype != torch.bfloat16:
        return "it is not in bf16"
    if not attention.head_k_dim == attention.head_v_dim == _HEAD_DIM:
        return f"its heads are not of {_HEAD_DIM} values"
    if weight.shape[1] != _TAPS or attention.activation not in ("silu", "swish"):
        return f"its convolution is not one of {_TAPS} taps with SiLU"
    return None


def _obstacle_to_decode() -> str | None:
    return _chosen_by_user(get_exec().mamba.linear_attn_decode_backend)


def _obstacle_to_prefill() -> str | None:
    flags, uses = get_exec(), partial(check_cuda_graph_backend, Phase.PREFILL)
    captures_rule = uses(Backend.BREAKABLE) and envs.SGLANG_ENABLE_GDN_PREFILL_GRAPH_EXTEND.get()
    if captures_rule or uses(Backend.FULL) or uses(Backend.TC_PIECEWISE):
        return "its prefill graphs capture or compile the whole layer"
    if flags.features.enable_mis:
        return "multi-item scoring is on"
    return _chosen_by_user(flags.mamba.linear_attn_prefill_backend)


def _chosen_by_user(for_phase: str | None) -> str | None:
    for_all = get_exec().mamba.linear_attn_backend
    if for_phase or for_all != "triton":
        return f"you chose the linear attention back end {for_phase or for_all}"
    return None
