"""4-bit weights, packed once."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tilewright._runtime.checks import HALF_DTYPES, INDEX_DTYPES, Checker
from tilewright.ops.gemm.int4 import checkpoints, layout

_NAME = "Int4Weights.pack"
_MAX_SCALE = 2.0**26  # the CUDA kernels multiply one by 2^101


@dataclass(frozen=True, eq=False, repr=False)
class Int4Weights:
    """A weight [K, N] for `gemm`, in about half a byte for each value.

    Make it with `pack` or `from_checkpoint`. Every back end reads the same records.
    """

    records: Tensor
    order: Tensor | None  # the row of the weight that each packed row is
    shape: tuple[int, int]
    dtype: torch.dtype  # of the scales, and so of the activations
    group: int  # in the records, which repeat a scale for all of K in each step
    has_zeros: bool

    @classmethod
    def pack(
        cls,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        *,
        group_index: Tensor | None = None,
    ) -> "Int4Weights":
        """Copy the weight `(codes - zeros) * scales`, on its device.

        `codes` is uint8 [K, N], `scales` fp16 or bf16 [K / group, N], and `zeros` uint8 of that
        shape, or None for 8. Codes and zeros are below 16. A group is 32, 64 or 128 values, or all
        of K. With `group_index` [K], row i is in group `group_index[i]` (activation order).
        """
        check = Checker(_NAME)
        check.tensor("codes", codes, ["K", "N"], [torch.uint8])
        k, n = codes.shape
        scales = scales.detach() if isinstance(scales, Tensor) else scales
        check.tensor("scales", scales, ["K / group", n], HALF_DTYPES)
        if zeros is not None:
            check.tensor("zeros", zeros, scales.shape, [torch.uint8])
        group = _group_of(check, k, len(scales))
        for name, values in ("codes", codes), ("zeros", zeros):
            if values is not None and values.numel() and (largest := int(values.max())) > 15:
                check.wrong_value(name, "from 0 to 15", largest)
        if ((sizes := scales.float().abs()) >= _MAX_SCALE).logical_and(sizes.isfinite()).any():
            check.wrong_value("scales", "below 2^26", float(sizes.nan_to_num(0, 0).max()))
        order = None if group_index is None else _order_of(check, group_index, k, group)
        if order is not None:
            codes = codes[order]
        if len(scales) == 1:
            group, steps = layout.STEP, -(-k // layout.STEP)
            scales, zeros = (
                scales.expand(steps, n),
                None if zeros is None else zeros.expand(steps, n),
            )
        records = layout.pack(codes, scales, zeros, group)
        return cls(records, order, (k, n), scales.dtype, group, zeros is not None)

    @classmethod
    def from_checkpoint(
        cls,
        tensors: Mapping[str, Tensor],
        config: Mapping[str, Any],
        prefix: str = "",
        *,
        dtype: torch.dtype | None = None,
    ) -> "Int4Weights":
        """Pack one linear layer of a GPTQ, AWQ or compressed-tensors checkpoint, less its bias.

        `tensors` are as they were saved, and the layer's names start with `prefix`, such as
        "model.layers.0.mlp.up_proj.". `config` is the `quantization_config` of config.json. The
        scales are rounded to `dtype`, if the activations will not have theirs.
        """
        codes, scales, zeros, group_index = checkpoints.read(tensors, config, prefix)
        dtype = dtype or scales.dtype
        if dtype not in HALF_DTYPES:
            Checker(checkpoints.NAME).wrong_type("dtype", "torch.float16 or torch.bfloat16", dtype)
        return cls.pack(codes, scales.to(dtype), zeros, group_index=group_index)

    @property
    def device(self) -> torch.device:
        return self.records.device

    def to(self, device: torch.device | str | int) -> "Int4Weights":
        """The same weights on another device."""
        device = torch.device(device)
        order = None if self.order is None else self.order.to(device)
        return replace(self, records=self.records.to(device), order=order)

    def dequantize(self) -> Tensor:
        """The weight [K, N] as `gemm` multiplies it: each value rounded once, to `dtype`."""
        weights = layout.dequantise(self.records, *self.shape, self.group, self.dtype)
        return weights if self.order is None else weights[self.order.argsort()]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"version": layout.VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = dict(state)
        if (version := fields.pop("version", None)) != layout.VERSION:
            raise ValueError(
                f"Int4Weights: these were saved in layout {version}, and this tilewright reads "
                f"layout {layout.VERSION}; pack them again"
            )
        vars(self).update(fields)

    def __repr__(self) -> str:
        return f"Int4Weights(shape={self.shape}, dtype={self.dtype}, device={str(self.device)!r})"


def _group_of(check: Checker, k: int, groups: int) -> int:
    for group in (*layout.GROUPS, k):
        if groups * group == k and (group or groups == 1):
            return group
    expected = f"one row, or one for each 32, 64 or 128 values of K, which is {k}"
    check.wrong_value("scales", expected, f"{groups} rows")


def _order_of(check: Checker, group_index: Tensor, k: int, group: int) -> Tensor | None:
    """The rows sorted by group, or None if they are already."""
    check.tensor("group_index", group_index, [k], INDEX_DTYPES)
    indices, order = group_index.sort(stable=True)
    rows = torch.arange(k, device=order.device)
    if (indices != rows // max(group, 1)).any():
        check.wrong_value("group_index", f"each group's number {group} times", "other counts")
    return None if torch.equal(order, rows) else order.int()
