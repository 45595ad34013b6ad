"""What `quantize_fp8` must give, bit for bit. It computes in fp64 and rounds where the op does."""

import torch
from torch import Tensor


def quantize_fp8(
    x: Tensor, group_size: int | None = 128, power_of_two: bool = False
) -> tuple[Tensor, Tensor]:
    """The codes, as fp64, and the scales."""
    groups = (
        x.double()[:, None] if group_size is None else x.double().unflatten(1, (-1, group_size))
    )
    largest = torch.nn.functional.pad(groups.abs(), (0, 1)).amax(2, keepdim=True)
    scales = (largest / 448).float().double().clamp_min(2.0**-126)
    if power_of_two:
        fraction = scales.frexp().mantissa
        scales = torch.where(fraction == 0.5, scales, scales / fraction)
    ratios = (groups / scales).float().double()
    size = ratios.abs().clamp_min(2.0**-6)
    step = size / size.frexp().mantissa / 16
    return ((ratios / step).round() * step).flatten(1), scales[..., 0].float()
