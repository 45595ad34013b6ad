"""Quantised checkpoints, as their writers lay them out. Each weight is rounded to the nearest."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

_FP8 = torch.float8_e4m3fn
_LARGEST_ACTIVATION = 16  # for static scales
_AWQ_COLUMNS = [0, 2, 4, 6, 1, 3, 5, 7]  # in a word, from its lowest nibble

# A layer's tensors by their names, and the weight that they stand for, in fp64.
Encoded = tuple[dict[str, Tensor], Tensor]


class Format(NamedTuple):
    config: dict[str, Any]  # the `quantization_config`, or a group in compressed-tensors'
    encode: Callable[[Tensor], Encoded]  # takes a weight [N, K]


def config_of(formats: Sequence[Format], ignored: Sequence[str]) -> dict[str, Any]:
    """With several, which only compressed-tensors can mix, each is for the layer of its place."""
    if "quant_method" in formats[0].config:
        (only,) = formats
        return only.config | {"modules_to_not_convert": list(ignored)}
    targets = [rf"re:.*layers\.{n}\." for n in range(len(formats))] if formats[1:] else ["Linear"]
    groups = {t: one.config | {"targets": [t]} for t, one in zip(targets, formats, strict=True)}
    return {
        "quant_method": "compressed-tensors",
        "format": formats[0].config["format"],
        "config_groups": groups,
        "ignore": list(ignored),
    }


def _eight_bits(
    weight: Tensor,
    dtype: torch.dtype,
    block: tuple[int | None, int | None],
    scale_name: str = "weight_scale",
    static: bool = False,
) -> Encoded:
    """A side of `block` that is None spans the weight."""
    rows, columns = (side or whole for side, whole in zip(block, weight.shape, strict=True))
    blocks = weight.float().unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    largest = 448 if dtype == _FP8 else 127
    scales = blocks.abs().amax((1, 3), keepdim=True) / largest
    codes = (blocks / scales if dtype == _FP8 else (blocks / scales).round()).to(dtype)
    tensors = {"weight": codes.view(weight.shape), scale_name: scales[:, 0, :, 0]}
    if block == (None, None):
        tensors[scale_name] = scales.view(1)
    if static:
        tensors["input_scale"] = scales.new_full((1,), _LARGEST_ACTIVATION / largest)
    return tensors, (codes.double() * scales).view(weight.shape)


def _four_bits(
    weight: Tensor, pack: Callable[..., dict[str, Tensor]], group: int | None, zeros: bool
) -> Encoded:
    groups = weight.float().unflatten(1, (-1, group or weight.shape[1]))
    low, high = groups.aminmax(dim=2, keepdim=True)
    scales = ((high - low) / 15 if zeros else torch.maximum(high, -low) / 7).bfloat16()
    zero = (-low / scales).round().clamp(0, 15) if zeros else torch.full_like(low, 8)
    codes = ((groups / scales).round() + zero).clamp(0, 15)
    tensors = pack(codes.flatten(1), scales[..., 0], zero[..., 0] if zeros else None)
    return tensors, ((codes - zero).double() * scales).flatten(1)


def _words(nibbles: Tensor) -> Tensor:
    """Eight of each row to an int32, lowest first."""
    pairs = nibbles.to(torch.uint8).contiguous()
    return (pairs[:, ::2] | pairs[:, 1::2] << 4).flatten().view(torch.int32).view(len(pairs), -1)


def _gptq(codes: Tensor, scales: Tensor, _: None) -> dict[str, Tensor]:
    k, groups = codes.shape[1], scales.shape[1]
    return {
        "qweight": _words(codes).T,
        "scales": scales.T.half(),
        "qzeros": _words(torch.full_like(scales.T, 8 - 1)),
        "g_idx": torch.arange(k, dtype=torch.int32) // (k // groups),
    }


def _awq(codes: Tensor, scales: Tensor, zeros: Tensor) -> dict[str, Tensor]:
    def words(values: Tensor) -> Tensor:
        return _words(values.T.unflatten(1, (-1, 8))[..., _AWQ_COLUMNS].flatten(1))

    return {"qweight": words(codes), "scales": scales.T.half(), "qzeros": words(zeros)}


def _pack_quantized(codes: Tensor, scales: Tensor, zeros: Tensor | None) -> dict[str, Tensor]:
    tensors = {"weight_packed": _words(codes), "weight_scale": scales}
    tensors["weight_shape"] = torch.tensor(codes.shape)
    return tensors if zeros is None else tensors | {"weight_zero_point": _words(zeros.T).T}


def _compressed_8(dtype: torch.dtype, strategy: str, activations: str, **others: Any) -> Format:
    kind = "float" if dtype == _FP8 else "int"
    weights: dict[str, Any] = {"num_bits": 8, "type": kind, "strategy": strategy}
    inputs = weights | {"strategy": activations, "dynamic": activations != "tensor"} | others
    if strategy == "block":
        weights["block_structure"], inputs["group_size"] = [128, 128], 128
    block = {"tensor": (None, None), "channel": (1, None), "block": (128, 128)}[strategy]
    return Format(
        {"format": f"{kind}-quantized", "weights": weights, "input_activations": inputs},
        partial(_eight_bits, dtype=dtype, block=block, static=activations == "tensor"),
    )


def _compressed_4(group: int | None, zeros: bool) -> Format:
    weights = {"num_bits": 4, "type": "int", "symmetric": not zeros}
    weights |= {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    encode = partial(_four_bits, pack=_pack_quantized, group=group, zeros=zeros)
    return Format({"format": "pack-quantized", "weights": weights}, encode)


_INT4 = {"bits": 4, "group_size": 128}
FORMATS = {
    "fp8": Format(
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        partial(_eight_bits, dtype=_FP8, block=(128, 128), scale_name="weight_scale_inv"),
    ),
    "fp8-block": _compressed_8(_FP8, "block", "group"),
    "fp8-channel": _compressed_8(_FP8, "channel", "token"),
    "fp8-static": _compressed_8(_FP8, "tensor", "tensor"),
    "int8": _compressed_8(torch.int8, "channel", "token"),
    "int8-static": _compressed_8(torch.int8, "tensor", "tensor"),
    "int8-zeros": _compressed_8(torch.int8, "channel", "token", symmetric=False),
    "int4": _compressed_4(128, zeros=False),
    "int4-zeros": _compressed_4(64, zeros=True),
    "int4-channel": _compressed_4(None, zeros=False),
    "gptq": Format(
        {"quant_method": "gptq", **_INT4, "sym": True, "desc_act": False},
        partial(_four_bits, pack=_gptq, group=128, zeros=False),
    ),
    "awq": Format(
        {"quant_method": "awq", **_INT4, "zero_point": True, "version": "gemm"},
        partial(_four_bits, pack=_awq, group=128, zeros=True),
    ),
}


def quantise(
    tensors: dict[str, Tensor], formats: Sequence[Format]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A model's tensors and `quantization_config`. Its projections become what they stand for."""
    saved: dict[str, Tensor] = {}
    ignored = []
    for key, tensor in tensors.items():
        name = key.removesuffix(".weight")
        if name.endswith("_proj"):
            layer = int(name.partition("layers.")[2].partition(".")[0])
            encoded, weight = formats[layer % len(formats)].encode(tensor)
            saved |= {f"{name}.{part}": one.contiguous().cpu() for part, one in encoded.items()}
            tensor.copy_(weight)
        else:
            saved[key] = tensor
            ignored += [name] * (tensor.dim() == 2)
    return saved, config_of(formats, ignored)
