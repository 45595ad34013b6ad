"""The device that a command runs on."""

import torch


def describe(device: torch.device) -> str:
    if device.type == "cpu":
        return "the CPU" if torch.cuda.is_available() else "the CPU (no GPU was found)"
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name} ({device}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB)"


def warn_of_compiling(device: torch.device) -> None:
    if device.type != "cpu":
        print("Kernels that are not in the cache yet compile now, which can take minutes.")
