"""Takes over the 4-bit layers that vLLM, in batch-invariant mode, would dequantise in every step.

They have no kernel, and keep the checkpoint's tensors. We pack those as `four_bit` does.
"""

from collections.abc import Callable
from copy import copy
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

from torch import nn
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQLinearMethod
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQLinearMethod
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    CompressedTensorsWNA16,
)

from tilewright import Int4Weights
from tilewright.integrations._compatibility import named_parameters, require_signature
from tilewright.integrations.vllm._linear import four_bit, judging


class _Checkpoint(NamedTuple):
    apply: str  # the name of the method that multiplies
    names: tuple[str, ...]  # of a layer's codes, its scales, and any zero points
    pack: Callable[..., Int4Weights]  # takes those tensors
    bits: Callable[[Any], int]


def _pack_awq(codes: Any, scales: Any, zeros: Any) -> Int4Weights:
    tensors = {"qweight": codes, "scales": scales, "qzeros": zeros}
    return Int4Weights.from_checkpoint(tensors, {"quant_method": "awq", "bits": 4})


def _pack_gptq(codes: Any, scales: Any, _: Any) -> Int4Weights:
    """vLLM takes only symmetric ones, and reads no zero points."""
    return _pack_compressed(codes.T, scales.T)


def _pack_compressed(codes: Any, scales: Any, zeros: Any = None) -> Int4Weights:
    tensors = {"weight_packed": codes, "weight_scale": scales}
    tensors |= {} if zeros is None else {"weight_zero_point": zeros}
    return four_bit.pack(tensors, (8 * codes.shape[1], len(codes)), scales.dtype)


_AWQ = _Checkpoint(
    "apply", ("qweight", "scales", "qzeros"), _pack_awq, lambda one: one.quant_config.weight_bits
)
_CHECKPOINTS = {
    AutoAWQLinearMethod: _AWQ,
    AutoGPTQLinearMethod: _AWQ._replace(pack=_pack_gptq),
    CompressedTensorsWNA16: _Checkpoint(
        "apply_weights",
        ("weight_packed", "weight_scale", "weight_zero_point"),
        _pack_compressed,
        lambda scheme: scheme.num_bits,
    ),
}


def install(patch: Callable[[object, str, object], None]) -> None:
    for kind in _CHECKPOINTS:
        patch(kind, "process_weights_after_loading", _adopting(kind.process_weights_after_loading))


def _adopting(theirs: four_bit.Process) -> four_bit.Process:
    """We pack while vLLM loads, so that our records lie in the pool that it puts to sleep."""

    def process(method: Any, layer: nn.Module) -> None:
        theirs(method, layer)
        is_new = type(method) in _CHECKPOINTS and not any(judging.parts(layer))
        if is_new and _admits(method, layer):
            _adopt(method).process_weights_after_loading(layer)

    return process


def process_weights_after_loading(self: Any, layer: nn.Module) -> None:
    checkpoint = _CHECKPOINTS[type(self)]
    names = [name for name in checkpoint.names if hasattr(layer, name)]
    packed = checkpoint.pack(*(getattr(layer, name).data for name in names))
    four_bit.keep(packed, self, layer, names)


def _adopt(method: Any) -> Any:
    checkpoint = _CHECKPOINTS[type(method)]
    method.w_q_name = checkpoint.names[0]
    method.process_weights_after_loading = MethodType(process_weights_after_loading, method)
    setattr(method, checkpoint.apply, MethodType(four_bit.apply_weights, method))
    return method


def _admits(method: Any, layer: nn.Module) -> bool:
    """Each shape is tried, since the trial also shows that its groups can be packed."""
    checkpoint = _CHECKPOINTS[type(method)]
    format, limit = (four_bit.INT4, None) if checkpoint.bits(method) == 4 else four_bit.OTHER_BITS
    kind = type(method), [(name, one.shape) for name, one in layer.named_parameters()]
    return judging.admits(layer, format, limit, kind, partial(_try, method, layer))


def _try(method: Any, layer: nn.Module) -> None:
    name = _CHECKPOINTS[type(method)].apply
    require_signature(getattr(type(method), name), named_parameters(four_bit.apply_weights))
    ours, twin = _adopt(copy(method)), four_bit.copy_of(layer)
    ours.process_weights_after_loading(twin)
    our_apply = partial(getattr(ours, name), twin)
    their_apply = partial(getattr(method, name), layer)
    shape, device = ours.tilewright_form[0], getattr(layer, ours.w_q_name).device
    judging.require_same(method, our_apply, their_apply, shape, device)
