"""Times a denoising step of FLUX.1's transformer in diffusers, without and with accelerate."""

import argparse
import copy
import statistics
import time
from typing import Any

import diffusers
import torch
from torch import Tensor

from kernels.workload import relative_error
from tilewright._runtime.backend import BACKENDS
from tilewright.integrations.diffusers import accelerate

_PIXELS_PER_TOKEN = 16
_TOLERANCE = 5e-2


def _flux(heads: int, layers: list[int], device: torch.device) -> Any:
    """Weights are random. The norms' are large, or attention would hide a wrong rotation."""
    sizes = {"num_attention_heads": heads, "num_layers": layers[0], "num_single_layers": layers[1]}
    with torch.device("meta"):  # in fp32, it would take 48 GB
        model = diffusers.FluxTransformer2DModel(**sizes, guidance_embeds=True)
    model = model.bfloat16().to_empty(device=device).eval().requires_grad_(False)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.reset_parameters()
        elif isinstance(module, torch.nn.RMSNorm):
            module.weight.normal_(2.0, 0.5)
    return model


def _inputs(config: Any, batch: int, side: int, text: int) -> dict[str, Tensor]:
    inputs = {
        "hidden_states": torch.randn(batch, side * side, config.in_channels),
        "encoder_hidden_states": torch.randn(batch, text, config.joint_attention_dim),
        "pooled_projections": torch.randn(batch, config.pooled_projection_dim),
        "timestep": torch.full((batch,), 0.5),
        "guidance": torch.full((batch,), 3.5),
        "txt_ids": torch.zeros(text, 3),
        "img_ids": torch.cartesian_prod(*map(torch.arange, (1, side, side))),
    }
    return {name: tensor.bfloat16() for name, tensor in inputs.items()}


def _step(model: Any, inputs: dict[str, Tensor]) -> tuple[float, Tensor]:
    """Milliseconds until the device is idle, and the prediction."""
    start = time.perf_counter()
    sample = model(**inputs).sample
    if sample.is_cuda:
        torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start), sample


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(
        prog="python -m tools.bench.diffusers_step", description=__doc__
    )
    parser.add_argument("--size", type=int, default=1024 if on_gpu else 128, help="in pixels")
    parser.add_argument("--text", type=int, default=512 if on_gpu else 16, help="tokens")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--heads", type=int, default=24 if on_gpu else 2, help="of 128")
    parser.add_argument(
        "--layers", type=int, nargs=2, default=[19, 38] if on_gpu else [1, 2], help="double, single"
    )
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--compile", action="store_true", help="the blocks, on both sides")
    parser.add_argument("--backend", choices=BACKENDS, help="force one of our back ends")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    device = torch.device("cuda" if on_gpu else "cpu")
    stock = _flux(args.heads, args.layers, device)
    ours = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
    models = {"diffusers": stock, "tilewright": accelerate(ours, backend=args.backend)}
    if args.compile:
        for model in models.values():
            model.compile_repeated_blocks(fullgraph=True)
    inputs = _inputs(stock.config, args.batch, args.size // _PIXELS_PER_TOKEN, args.text)
    inputs = {name: tensor.to(device) for name, tensor in inputs.items()}

    error = relative_error(_step(ours, inputs)[1], _step(stock, inputs)[1])
    if not error < _TOLERANCE:
        raise SystemExit(f"the predictions differ by {error:.1e}, so nothing was timed")
    rounds = [[_step(model, inputs)[0] for model in models.values()] for _ in range(args.rounds)]

    print(
        f"{args.size} x {args.size}, {' + '.join(map(str, args.layers))} layers of {args.heads} "
        f"heads, on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}; "
        f"the predictions differ by {error:.1e}"
    )
    medians = []
    for name, times in zip(models, zip(*rounds, strict=True), strict=True):
        medians.append(statistics.median(times))
        print(f"{name:12}{medians[-1]:9.2f} ms  ({min(times):.2f} to {max(times):.2f})")
    print(f"{'ratio':12}{medians[0] / medians[1]:9.2f}x")


if __name__ == "__main__":
    main()
