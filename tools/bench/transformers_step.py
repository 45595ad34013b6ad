"""Times a prefill and a cached decode step of each served family, before and after accelerate."""

import argparse
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernels.workload import relative_error
from tilewright._runtime.backend import BACKENDS
from tilewright.integrations.transformers import accelerate
from tools.bench.timing import ModelTiming, time_model
from tools.bench.transformers_models import FAMILIES, build

_time = partial(time_model, warmups=2)

# Not cuDNN's, which builds a plan for each new length of the cache, and so in every decode step.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@torch.no_grad()
def _steps(model: Any, prompt: Tensor, batch: Tensor, repeats: int) -> list[ModelTiming]:
    prefill = _time(lambda: model(prompt, use_cache=True, logits_to_keep=64), repeats)
    # The cache, under the name by which this release takes it.
    output = model(batch, use_cache=True, logits_to_keep=1)
    cache = {name: value for name, value in output.items() if isinstance(value, transformers.Cache)}
    return [prefill, _time(lambda: model(batch[:, :1], **cache), repeats)]


def _compare(family: str, args: argparse.Namespace, device: torch.device) -> None:
    torch.manual_seed(0)
    model = build(family, args.width, args.layers, device)
    config = model.config.get_text_config()
    prompt = torch.randint(config.vocab_size, (1, args.tokens), device=device)
    batch = torch.randint(config.vocab_size, (args.batch, args.context), device=device)

    with sdpa_kernel(_ATTENTION):
        before = _steps(model, prompt, batch, args.repeats)
        after = _steps(accelerate(model, backend=args.backend), prompt, batch, args.repeats)

    print(f"{family}, {args.layers} layers of width {config.hidden_size}")
    names = [f"prefill, {args.tokens} tokens", f"decode, {args.batch} sequences"]
    for name, theirs, ours in zip(names, before, after, strict=True):
        print(
            f"  {name:26}{theirs.ms:9.2f} ms{ours.ms:10.2f} ms{theirs.ms / ours.ms:7.2f}x"
            f"  {relative_error(ours.logits, theirs.logits):.1e}",
            flush=True,
        )


def main(argv: list[str] | None = None) -> None:
    on_gpu = torch.cuda.is_available()
    families = [name for name in FAMILIES if name in transformers.CONFIG_MAPPING]
    parser = argparse.ArgumentParser(
        prog="python -m tools.bench.transformers_step", description=__doc__
    )
    parser.add_argument("--families", nargs="+", choices=families, default=families)
    parser.add_argument("--tokens", type=int, default=4096 if on_gpu else 128, help="in prefill")
    parser.add_argument("--batch", type=int, default=32 if on_gpu else 2, help="in decode")
    parser.add_argument("--context", type=int, default=128, help="cached tokens, in decode")
    parser.add_argument(
        "--layers", type=int, default=4, help="in a hybrid, every fourth is full attention"
    )
    parser.add_argument(
        "--width",
        type=int,
        default=None if on_gpu else 128,
        help="on a GPU, the family's own by default",
    )
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--backend", choices=BACKENDS, help="force one of our back ends")
    args = parser.parse_args(argv)

    found = [name for name in ("fla", "causal_conv1d") if find_spec(name)]
    print(
        f"On {torch.cuda.get_device_name() if on_gpu else 'the CPU'}; "
        f"optional kernels installed: {', '.join(found) or 'none'}"
    )
    print(f"{'':28}{'transformers':>12}{'tilewright':>13}{'ratio':>8}  logits differ by")
    for family in args.families:
        _compare(family, args, torch.device("cuda" if on_gpu else "cpu"))


if __name__ == "__main__":
    main()
