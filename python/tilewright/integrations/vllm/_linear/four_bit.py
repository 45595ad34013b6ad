"""Takes over the 4-bit layers that vLLM gives to Machete, before it would repack their weights.

Our records replace the packed codes, under their name, and the scales and zero points are emptied.
So there is one copy, which vLLM offloads, puts to sleep and reloads as it does any parameter.
"""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.quantization.utils import replace_parameter
from vllm.scalar_type import scalar_types

from tilewright import Int4Weights, gemm
from tilewright.integrations._compatibility import named_parameters, require_signature
from tilewright.integrations.vllm._linear import judging

INT4 = judging.Format("int4 products", "mixed_precision")
OTHER_BITS = INT4._replace(name="quantised products"), "the weights do not have 4 bits"
# vLLM brings GPTQ's and AWQ's tensors into this form too, or into its transpose.
_PACKING = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"all": {"weights": {"num_bits": 4}}},
}

Process = Callable[[Any, nn.Module], None]


def adopting(theirs: Process) -> Process:
    """Wraps Machete's `process_weights_after_loading`."""

    def process(kernel: Any, layer: nn.Module) -> None:
        if not hasattr(kernel, "tilewright_part") and _admits(kernel, layer, theirs):
            _adopt(kernel).process_weights_after_loading(layer)
        else:
            theirs(kernel, layer)

    return process


def process_weights_after_loading(self: Any, layer: nn.Module) -> None:
    tensors = {key: getattr(layer, name) for key, name in _names(self).items()}
    tensors = {key: one.data.T if one.output_dim else one.data for key, one in tensors.items()}
    packed = pack(tensors, self.config.partition_weight_shape, self.config.act_type)
    keep(packed, self, layer, _names(self).values())


def pack(tensors: dict[str, Tensor], shape: Sequence[int], dtype: torch.dtype) -> Int4Weights:
    """From compressed-tensors' form. `shape` is [K, N]."""
    sizes = {"weight_shape": torch.tensor(shape[::-1], device="cpu")}
    return Int4Weights.from_checkpoint(tensors | sizes, _PACKING, dtype=dtype)


def keep(packed: Int4Weights, kernel: Any, layer: nn.Module, names: Iterable[str]) -> None:
    """In place of these parameters, for `apply_weights`."""
    kernel.tilewright_form = packed.shape, packed.dtype, packed.group, packed.has_zeros
    for name in names:
        kept = packed.records if name == kernel.w_q_name else getattr(layer, name).data.new_empty(0)
        replace_parameter(layer, name, nn.Parameter(kept, requires_grad=False))


def apply_weights(self: Any, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
    packed = Int4Weights(getattr(layer, self.w_q_name), None, *self.tilewright_form)
    y = gemm(x.reshape(-1, x.shape[-1]), packed, bias=bias, backend=judging.BACKEND)
    return y.view(*x.shape[:-1], y.shape[1])


def _names(kernel: Any) -> dict[str, str]:
    """The layer's parameters, by compressed-tensors' names for them."""
    zeros = {"weight_zero_point": kernel.w_zp_name} if kernel.config.zero_points else {}
    return {"weight_packed": kernel.w_q_name, "weight_scale": kernel.w_s_name, **zeros}


def _adopt(kernel: Any) -> Any:
    for method in process_weights_after_loading, apply_weights:
        setattr(kernel, method.__name__, MethodType(method, kernel))
    return kernel


def _admits(kernel: Any, layer: nn.Module, theirs: Process) -> bool:
    config, limit, format = kernel.config, None, INT4
    if config.weight_type not in (scalar_types.uint4, scalar_types.uint4b8):
        format, limit = OTHER_BITS
    elif config.act_type not in (torch.float16, torch.bfloat16):
        limit = "the activations do not have 16 bits"
    elif config.group_size > 0 and config.partition_weight_shape[0] % config.group_size:
        limit = "K is no multiple of the group"
    kind = kernel.w_q_name, config.weight_type, config.act_type, config.group_size
    return judging.admits(kernel, format, limit, kind, partial(_try, kernel, layer, theirs))


def _try(kernel: Any, layer: nn.Module, process: Process) -> None:
    """Each side packs a copy of the layer's weights."""
    require_signature(type(kernel).apply_weights, named_parameters(apply_weights))
    ours, (our_layer, their_layer) = _adopt(copy(kernel)), (copy_of(layer) for _ in range(2))
    ours.process_weights_after_loading(our_layer)
    process(kernel, their_layer)
    judging.require_same(
        kernel,
        partial(ours.apply_weights, our_layer),
        partial(kernel.apply_weights, their_layer),
        kernel.config.partition_weight_shape,
        getattr(layer, kernel.w_q_name).device,
    )


def copy_of(layer: nn.Module) -> nn.Module:
    """Of its parameters, with their classes and attributes."""
    twin = nn.Module()
    for name, parameter in layer.named_parameters(recurse=False):
        clone: Any = Tensor._make_subclass(type(parameter), parameter.data.clone())
        vars(clone).update(vars(parameter))
        twin.register_parameter(name, clone)
    return twin
