"""What the choice of a kernel needs to know of the device."""

from typing import NamedTuple

import torch

_SHARE_OF_PEAK = 0.9285  # of memory's bandwidth, that a GEMM reaches


class Gpu(NamedTuple):
    name: str
    num_sms: int
    memory_bytes: float  # that it reads in a nanosecond

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        found = torch.cuda.get_device_properties(device)
        transfers = 2 * found.memory_clock_rate / 1e6  # the clock is in kHz, and both edges count
        peak = transfers * found.memory_bus_width / 8
        return cls(found.name, found.multi_processor_count, _SHARE_OF_PEAK * peak)
