"""Times one mixed-adapter decode step of a Llama model: bare, through PEFT, and accelerated."""

import argparse
from functools import partial
from typing import Any

import peft
import torch
import transformers

from kernels.workload import relative_error
from tilewright._runtime.backend import BACKENDS
from tilewright.integrations.peft import accelerate
from tools.bench.timing import time_model

_PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
_LLAMA_8B_WIDTH = 4096
_time = partial(time_model, warmups=3)


def _llama(width: int, layers: int, device: torch.device) -> Any:
    """Llama-3-8B's proportions, with a small vocabulary and random weights."""
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_attention_heads=32,
        num_key_value_heads=8,
        num_hidden_layers=layers,
        vocab_size=1024,
    )
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _with_adapters(base: Any, names: list[str], rank: int) -> Any:
    def config() -> Any:
        return peft.LoraConfig(
            task_type="CAUSAL_LM", r=rank, target_modules=_PROJECTIONS, init_lora_weights=False
        )

    model = peft.get_peft_model(base, config(), adapter_name=names[0])
    for name in names[1:]:
        model.add_adapter(name, config())
    return model.eval()


def main(argv: list[str] | None = None) -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(prog="python -m tools.bench.peft_step", description=__doc__)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--width", type=int, default=_LLAMA_8B_WIDTH if on_gpu else 256)
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--backend", choices=BACKENDS, help="force one of our back ends")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    device = torch.device("cuda" if on_gpu else "cpu")
    base = _llama(args.width, args.layers, device)
    ids = torch.randint(base.config.vocab_size, (args.tokens, 1), device=device)
    adapters = [f"adapter_{index}" for index in range(args.adapters)]
    names = [adapters[row % args.adapters] for row in range(args.tokens)]

    bare_ms, bare = _time(lambda: base(ids), args.repeats)
    model = _with_adapters(base, adapters, args.rank)
    peft_ms, theirs = _time(lambda: model(ids, adapter_names=names), args.repeats)
    accelerate(model, backend=args.backend)
    our_ms, ours = _time(lambda: model(ids, adapter_names=names), args.repeats)

    print(
        f"{args.tokens} tokens over {args.adapters} adapters of rank {args.rank}, {args.layers} "
        f"layers of width {args.width}, on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}"
    )
    print(f"no adapters {bare_ms:8.2f} ms")
    print(f"PEFT        {peft_ms:8.2f} ms")
    print(f"tilewright  {our_ms:8.2f} ms   {peft_ms / our_ms:.1f}x PEFT's speed")
    print(
        f"Our logits differ from PEFT's by {relative_error(ours, theirs):.1e}; "
        f"the adapters move them by {relative_error(bare, theirs):.1e}."
    )


if __name__ == "__main__":
    main()
