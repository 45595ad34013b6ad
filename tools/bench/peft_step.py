"""Times one mixed-adapter decode step of a model: bare, through PEFT, and accelerated."""

import argparse
from functools import partial
from types import SimpleNamespace
from typing import Any

import peft
import torch
import transformers

from kernels.workload import relative_error
from tilewright._runtime.backend import BACKENDS
from tilewright.integrations.peft import accelerate
from tools.bench.timing import time_model

_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
_MLP = ["gate_proj", "up_proj", "down_proj"]
_EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
_LLAMA_8B_WIDTH, _QWEN_30B_WIDTH = 4096, 2048
_time = partial(time_model, warmups=3)


def _base(width: int, layers: int, experts: int, device: torch.device) -> Any:
    """Llama-3-8B's proportions, or Qwen3-30B-A3B's, with a small vocabulary and random weights."""
    if experts:
        kind = "qwen3_moe"
        sizes = {"num_experts": experts, "num_experts_per_tok": min(experts, 8)}
        sizes |= {"moe_intermediate_size": width * 3 // 8, "head_dim": width // 16}
    else:
        kind, sizes = "llama", {"intermediate_size": width * 7 // 2}
    config = transformers.AutoConfig.for_model(
        kind,
        hidden_size=width,
        num_attention_heads=32,
        num_key_value_heads=4 if experts else 8,
        num_hidden_layers=layers,
        vocab_size=1024,
        **sizes,
    )
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _with_adapters(base: Any, names: list[str], rank: int, on_experts: bool) -> Any:
    def config() -> Any:
        return peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=rank,
            target_modules=_ATTENTION if on_experts else _ATTENTION + _MLP,
            target_parameters=_EXPERTS if on_experts else None,
            init_lora_weights=False,
        )

    model = peft.get_peft_model(base, config(), adapter_name=names[0])
    for name in names[1:]:
        model.add_adapter(name, config())
    return model.eval()


def _in_turn(model: Any, ids: torch.Tensor, adapters: list[str]) -> Any:
    """PEFT refuses a mixed batch on experts, so each adapter's rows are a call of their own."""
    logits = ids.new_empty(*ids.shape, model.config.vocab_size, dtype=model.dtype)
    for index, name in enumerate(adapters[: len(ids)]):
        model.set_adapter(name)
        logits[index :: len(adapters)] = model(ids[index :: len(adapters)]).logits
    return SimpleNamespace(logits=logits)


def main(argv: list[str] | None = None) -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(prog="python -m tools.bench.peft_step", description=__doc__)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--width", type=int, help="by default the real model's, or 256 on a CPU")
    parser.add_argument("--experts", type=int, default=0, help="a Qwen3-MoE with this many")
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--backend", choices=BACKENDS, help="force one of our back ends")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    device = torch.device("cuda" if on_gpu else "cpu")
    real_width = _QWEN_30B_WIDTH if args.experts else _LLAMA_8B_WIDTH
    width = args.width or (real_width if on_gpu else 256)
    base = _base(width, args.layers, args.experts, device)
    ids = torch.randint(base.config.vocab_size, (args.tokens, 1), device=device)
    adapters = [f"adapter_{index}" for index in range(args.adapters)]
    names = [adapters[row % args.adapters] for row in range(args.tokens)]

    bare_ms, bare = _time(lambda: base(ids), args.repeats)
    model = _with_adapters(base, adapters, args.rank, bool(args.experts))
    mixed = partial(model, ids, adapter_names=names)
    in_peft = partial(_in_turn, model, ids, adapters) if args.experts else mixed
    peft_ms, theirs = _time(in_peft, args.repeats)
    accelerate(model, backend=args.backend)
    our_ms, ours = _time(mixed, args.repeats)

    print(
        f"{args.tokens} tokens over {args.adapters} adapters of rank {args.rank}, {args.layers} "
        f"layers of width {width}, on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}"
    )
    print(f"no adapters {bare_ms:8.2f} ms")
    print(f"PEFT        {peft_ms:8.2f} ms")
    ratios = f"{peft_ms / our_ms:.1f}x PEFT's speed, {our_ms / bare_ms:.2f}x the bare model's time"
    print(f"tilewright  {our_ms:8.2f} ms   {ratios}")
    print(
        f"Our logits differ from PEFT's by {relative_error(ours, theirs):.1e}; "
        f"the adapters move them by {relative_error(bare, theirs):.1e}."
    )


if __name__ == "__main__":
    main()
