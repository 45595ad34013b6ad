"""Times a prefill and a cached decode step of Qwen3-Next's layers, before and after accelerate."""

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

_QWEN3_NEXT_WIDTH = 2048
_time = partial(time_model, warmups=2)

# Not cuDNN's, which builds a plan for each new length of the cache, and so in every decode step.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _qwen3_next(width: int, layers: int, device: torch.device) -> Any:
    """Qwen3-Next-80B's heads at its width, and fewer at less. Weights are random.

    Dense MLPs do the arithmetic of its eleven active experts, with no routing to upset the logits.
    """
    key_heads = max(width // 128, 1)
    config = transformers.Qwen3NextConfig(
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        mlp_only_layers=list(range(layers)),
        num_hidden_layers=layers,
        num_attention_heads=key_heads,
        num_key_value_heads=max(key_heads // 8, 1),
        head_dim=256,
        linear_num_key_heads=key_heads,
        linear_num_value_heads=2 * key_heads,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        vocab_size=1024,
    )
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@torch.no_grad()
def _steps(model: Any, prompt: Tensor, batch: Tensor, repeats: int) -> list[ModelTiming]:
    prefill = _time(lambda: model(prompt, use_cache=True, logits_to_keep=64), repeats)
    # Beside the logits there is only the cache, under the name by which this release takes it.
    cache = dict(model(batch, use_cache=True, logits_to_keep=1))
    del cache["logits"]
    return [prefill, _time(lambda: model(batch[:, :1], **cache), repeats)]


def main(argv: list[str] | None = None) -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(
        prog="python -m tools.bench.transformers_step", description=__doc__
    )
    parser.add_argument("--tokens", type=int, default=4096 if on_gpu else 128, help="in prefill")
    parser.add_argument("--batch", type=int, default=32 if on_gpu else 2, help="in decode")
    parser.add_argument("--context", type=int, default=128, help="cached tokens, in decode")
    parser.add_argument("--layers", type=int, default=4, help="every fourth is full attention")
    parser.add_argument("--width", type=int, default=_QWEN3_NEXT_WIDTH if on_gpu else 128)
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--backend", choices=BACKENDS, help="force one of our back ends")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    device = torch.device("cuda" if on_gpu else "cpu")
    model = _qwen3_next(args.width, args.layers, device)
    prompt = torch.randint(model.config.vocab_size, (1, args.tokens), device=device)
    batch = torch.randint(model.config.vocab_size, (args.batch, args.context), device=device)

    with sdpa_kernel(_ATTENTION):
        before = _steps(model, prompt, batch, args.repeats)
        after = _steps(accelerate(model, backend=args.backend), prompt, batch, args.repeats)

    found = [name for name in ("fla", "causal_conv1d") if find_spec(name)]
    print(
        f"{args.layers} layers of width {args.width}, on "
        f"{torch.cuda.get_device_name() if on_gpu else 'the CPU'}; "
        f"optional kernels installed: {', '.join(found) or 'none'}"
    )
    print(f"{'':28}{'transformers':>12}{'tilewright':>13}{'ratio':>8}  logits differ by")
    names = [f"prefill, {args.tokens} tokens", f"decode, {args.batch} sequences"]
    for name, theirs, ours in zip(names, before, after, strict=True):
        print(
            f"{name:28}{theirs.ms:9.2f} ms{ours.ms:10.2f} ms{theirs.ms / ours.ms:7.2f}x"
            f"  {relative_error(ours.logits, theirs.logits):.1e}"
        )


if __name__ == "__main__":
    main()
