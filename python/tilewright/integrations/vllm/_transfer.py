"""Sends a step's indices to the device."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def to_device(indices: Sequence[int] | NDArray[np.integer], device: torch.device) -> Tensor:
    """As int64, through pinned memory: a copy from any other waits for the stream."""
    host = torch.from_numpy(np.asarray(indices, dtype=np.int64))
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host
