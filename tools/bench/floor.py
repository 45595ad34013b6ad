"""The time that a case's bytes or FLOPs alone would take on a device."""

from collections.abc import Callable

import torch

from kernels.workload import Workload
from tools.bench.timing import time_in_turn


class Floor:
    """Measures the rates that it is not given: `bandwidth` in GB/s, and bf16 `tflops`."""

    def __init__(self, device: torch.device, bandwidth: float | None, tflops: float | None) -> None:
        self._device = device
        self._on_cpu = device.type == "cpu"
        self.bandwidth = bandwidth or self._measure_bandwidth()
        self.tflops = tflops or self._measure_tflops(torch.bfloat16)

    def microseconds(self, workload: Workload) -> float:
        """Tensor cores take 8-bit operands at twice the rate of 16-bit ones."""
        size = workload.dtype.itemsize
        tflops = self.tflops * 2 / size if size <= 2 else self._measure_tflops(workload.dtype)
        return max(workload.bytes_moved / self.bandwidth / 1e3, workload.flops / tflops / 1e6)

    def _measure_bandwidth(self) -> float:
        source = torch.ones(1 << (24 if self._on_cpu else 28), device=self._device)
        target = torch.empty_like(source)
        return 2 * source.nbytes / self._time(lambda: torch.neg(source, out=target)) / 1e3

    def _measure_tflops(self, dtype: torch.dtype) -> float:
        size = 256 if self._on_cpu else 4096
        a, b = torch.randn(2, size, size, dtype=dtype, device=self._device)
        return 2 * size**3 / self._time(lambda: a @ b.T) / 1e6

    def _time(self, step: Callable[[], object]) -> float:
        return time_in_turn([[step] * 4], self._device, rounds=5)[0].microseconds
