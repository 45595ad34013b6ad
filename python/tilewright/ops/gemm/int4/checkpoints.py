"""Reads one linear layer of a GPTQ, AWQ or compressed-tensors checkpoint."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._runtime.checks import HALF_DTYPES, INDEX_DTYPES, Checker
from tilewright.ops.gemm.int4.layout import SYMMETRIC_ZERO

NAME = "Int4Weights.from_checkpoint"
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # in which a word has its eight columns


class Unpacked(NamedTuple):
    """The arguments of `Int4Weights.pack`, but that the scales may be fp32."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    group_index: Tensor | None


def read(tensors: Mapping[str, Tensor], config: Mapping[str, Any], prefix: str) -> Unpacked:
    check = Checker(NAME)
    for name, value in ("tensors", tensors), ("config", config):
        if not isinstance(value, Mapping):
            check.wrong_type(name, "a dict", type(value).__name__)
    layer = _Layer(check, tensors, config, prefix)
    return _READERS[layer.setting(["quant_method", "method"], _READERS)](layer)


class _Layer(NamedTuple):
    check: Checker
    tensors: Mapping[str, Tensor]
    config: Mapping[str, Any]
    prefix: str

    def setting(self, names: Sequence[str], allowed: Collection[Any], default: Any = None) -> Any:
        """One that writers have given several `names`."""
        given = {name: self.config[name] for name in names if self.config.get(name) is not None}
        for name, value in (given or {names[0]: default}).items():
            # Of an enum in a config that transformers has read, the value.
            value = getattr(value, "value", value)
            found = value.lower() if isinstance(value, str) else value
            if found not in tuple(allowed):
                self.check.wrong_value(
                    f"config[{name!r}]", " or ".join(map(repr, allowed)), repr(value)
                )
        return found

    def has(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def tensor(
        self, name: str, shape: Sequence[int | str], dtypes: Collection[torch.dtype]
    ) -> Tensor:
        key = self.prefix + name
        if not self.has(name):
            self.check.wrong_value("tensors", f"a dict that has {key!r}", "one without")
        with torch.no_grad():
            self.check.tensor(key, self.tensors[key], shape, dtypes)
        return self.tensors[key].detach()

    def scales(self, name: str, *shape: int | str) -> Tensor:
        return self.tensor(name, shape, [*HALF_DTYPES, torch.float32])

    def words(self, name: str, *shape: int | str) -> Tensor:
        return self.tensor(name, shape, [torch.int32])

    def group_index(self, name: str, k: int) -> Tensor | None:
        return self.tensor(name, [k], INDEX_DTYPES) if self.has(name) else None


def _gptq(layer: _Layer) -> Unpacked:
    layer.setting(["bits"], [4])
    layer.setting(["is_marlin_format"], [False], False)
    layer.setting(["pack_dtype"], ["int32"], "int32")
    version = layer.setting(["checkpoint_format", "format"], ["gptq", "gptq_v2"], "gptq")
    scales = layer.scales("scales", "K / group", "N")
    groups, n = scales.shape
    codes = _nibbles(layer.words("qweight", "K / 8", n).T).T
    zeros = layer.words("qzeros", groups, -(-n // 8))
    if version == "gptq":
        # It stores each zero point less 1, and one that was 0 has borrowed from its neighbour.
        zeros = (zeros.long() + 0x11111111).int()
    if layer.config.get("desc_act"):
        layer.tensor("g_idx", [len(codes)], INDEX_DTYPES)
    points = _nibbles(zeros)[:, :n]
    is_symmetric = (points == SYMMETRIC_ZERO).all()  # which GPTQ saves like any other
    return Unpacked(
        codes, scales, None if is_symmetric else points, layer.group_index("g_idx", len(codes))
    )


def _awq(layer: _Layer) -> Unpacked:
    layer.setting(["bits", "w_bit"], [4])
    layer.setting(["version", "format", "checkpoint_format"], ["gemm"], "gemm")
    if layer.config.get("backend") == "llm-awq":
        layer.check.wrong_value("config['backend']", "one with AutoAWQ's packing", "'llm-awq'")
    words = layer.words("qweight", "K", "N / 8")
    scales = layer.scales("scales", "K / group", 8 * words.shape[1])
    codes, zeros = (
        _nibbles(packed).unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1)
        for packed in (words, layer.words("qzeros", len(scales), words.shape[1]))
    )
    return Unpacked(codes, scales, zeros, None)


def _compressed_tensors(layer: _Layer) -> Unpacked:
    """Its codes and zero points are signed, and stored plus 8."""
    schemes = _packed_schemes(layer)
    # On any device: a loader may leave it on the CPU.
    n, k = layer._replace(check=Checker(NAME)).tensor("weight_shape", [2], INDEX_DTYPES).tolist()
    codes = _nibbles(layer.words("weight_packed", n, -(-k // 8)))[:, :k].T
    scales = layer.scales("weight_scale", n, "K / group").T
    zeros = None
    if layer.has("weight_zero_point") or not any(s.get("symmetric", True) for s in schemes):
        zeros = _nibbles(layer.words("weight_zero_point", -(-n // 8), len(scales)).T)[:, :n]
    if all(s.get("actorder") in ("group", "dynamic", True) for s in schemes):
        layer.tensor("weight_g_idx", [k], INDEX_DTYPES)
    return Unpacked(codes, scales, zeros, layer.group_index("weight_g_idx", k))


def _packed_schemes(layer: _Layer) -> list[Mapping[str, Any]]:
    """Those of 4-bit integers. If a model has others too, the layer's tensors tell them apart."""
    schemes, others = [], []
    for group in (layer.config.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        packing = group.get("format") or layer.config.get("format")
        found = f"{packing} {weights.get('type', 'int')}{weights.get('num_bits')}"
        if found == "pack-quantized int4":
            schemes.append(weights)
        else:
            others.append(found)
    if not schemes:
        layer.check.wrong_value(
            "config['config_groups']", "pack-quantized int4", ", ".join(others) or None
        )
    return schemes


def _nibbles(words: Tensor) -> Tensor:
    """The eight of each int32 in a row, lowest first."""
    pairs = words.contiguous().flatten().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).reshape(len(words), 8 * words.shape[1])


_READERS = {"gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed_tensors}
