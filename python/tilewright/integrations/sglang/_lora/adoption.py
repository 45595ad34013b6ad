"""Decides what serves each of SGLang's LoRA layers."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

from sglang.srt.lora import layers, lora_moe_runners
from sglang.srt.lora.backend import lora_registry
from sglang.srt.lora.backend.chunked_backend import ChunkedSgmvLoRABackend
from torch import nn

from tilewright.integrations._compatibility import (
    Incompatible,
    named_parameters,
    require_signature,
)
from tilewright.integrations._patches import Patches
from tilewright.integrations._report import Part
from tilewright.integrations._trial import Trials
from tilewright.integrations.sglang._lora import experts, linear, trials
from tilewright.integrations.sglang._lora.backend import Backend
from tilewright.integrations.sglang._report import report

_LORA, _FUSED, _EXPERTS = "LoRA", "LoRA with its GEMM", "LoRA on experts"
_LINEAR = (
    layers.ColumnParallelLinearWithLoRA,
    layers.ReplicatedLinearWithLoRA,
    layers.RowParallelLinearWithLoRA,
)
_RUNNERS = ("triton", "marlin")  # of experts: those that call hooks


def install(patches: Patches) -> None:
    """Takes the name of SGLang's default back end, so that no flag is needed."""
    registry, name = lora_registry.LORA_SUPPORTED_BACKENDS, ChunkedSgmvLoRABackend.name
    if lora_registry.get_backend_from_name(name) is not ChunkedSgmvLoRABackend:
        raise Incompatible(f"another plug-in has replaced the back end {name}")
    for method in ("prepare_lora_batch", "forward_with_base"):
        ours, theirs = getattr(Backend, method), getattr(ChunkedSgmvLoRABackend, method)
        require_signature(theirs, named_parameters(ours))
    patches.callback(lora_registry.register_lora_backend(name), registry[name])
    lora_registry.register_lora_backend(name)(lambda: Backend)


def adopt(model: nn.Module, patches: Patches) -> Iterator[Part]:
    judge = Trials(report)
    for layer in model.modules():
        if isinstance(layer, layers.BaseLayerWithLoRA) and layer.set_lora:
            if isinstance(layer, layers.FusedMoEWithLoRA):
                yield _EXPERTS, _foreign(layer) or _adopt_experts(layer, judge, patches)
            elif isinstance(layer, _LINEAR):
                yield (_LORA, why) if (why := _foreign(layer)) else _adopt_linear(layer, judge)
            else:
                yield f"the LoRA of {type(layer.base_layer).__name__}", "it is no linear layer"


def _foreign(layer: Any) -> str | None:
    if isinstance(layer.lora_backend, Backend):
        return None
    return report.differences.get(_LORA, f"--lora-backend is {layer.lora_backend.name}")


def _adopt_linear(layer: Any, judge: Trials) -> Part:
    base, a = layer.base_layer, layer.lora_a
    kind = type(layer), a.shape, layer.lora_offsets, base.bias is None, base.skip_bias_add

    def trial(form: linear.Form) -> None:
        widths = [end - start for start, end in pairwise(layer.lora_offsets)]
        if any(size % 8 for size in (a.shape[2], layer.lora_b.shape[2], *widths)):
            raise Incompatible("its widths and --max-lora-rank are not all multiples of 8")
        trials.require_same_linear(layer, form)

    if obstacle := judge.obstacle(_LORA, kind, partial(trial, linear.apart)):
        return _LORA, obstacle
    fused_trial = partial(trial, linear.fused)
    fuses = linear.can_fuse(layer) and not judge.obstacle(_FUSED, kind, fused_trial)
    layer.tilewright_lora = linear.fused if fuses else linear.apart
    layer.lora_backend.serves_linear_layers = True
    return _FUSED if fuses else _LORA, None


def _adopt_experts(layer: Any, judge: Trials, patches: Patches) -> str | None:
    runner = layer._lora_runner_backend.value

    def trial() -> None:
        if runner not in _RUNNERS:
            raise Incompatible(f"the experts run on {runner}")
        original = lora_moe_runners.build_lora_hooks
        if "build_lora_hooks" not in patches.names:
            require_signature(original, ["hidden_states", "lora_info", "topk_ids"])
            patches.patch(lora_moe_runners, "build_lora_hooks", experts.unless_adopted(original))
        trials.require_same_experts(layer)

    kind = runner, layer.gate_up_lora_a_weights.shape, layer.gate_up_lora_b_weights.shape
    if not (obstacle := judge.obstacle(_EXPERTS, kind, trial)):
        experts.adopt(layer)
    return obstacle
