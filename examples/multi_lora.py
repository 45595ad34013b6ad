"""Generate with a different LoRA adapter on each row of one batch.

    python examples/multi_lora.py
    python examples/multi_lora.py --model MODEL --adapter FOLDER --adapter FOLDER

Needs peft and transformers. With no --adapter it makes three random ones.
"""

import argparse
import logging
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from tilewright.integrations.peft import accelerate


def save_random_adapters(base: Any, root: Path) -> list[Path]:
    """Stand-ins for trained adapters, with different ranks, targets and scalings."""
    options = {
        "attention": {"r": 8, "target_modules": ["q_proj", "v_proj"]},
        "mlp": {"r": 32, "target_modules": ["up_proj", "down_proj"], "use_rslora": True},
        "everything": {"r": 16, "target_modules": "all-linear"},
    }
    torch.manual_seed(0)
    for name, own in options.items():
        config = LoraConfig(task_type="CAUSAL_LM", lora_alpha=12, init_lora_weights=False, **own)
        adapted = get_peft_model(base, config)
        adapted.save_pretrained(root / name)
        adapted.unload()
    return [root / name for name in options]


def load(base: Any, folders: list[Path]) -> Any:
    names = [f"{index}-{folder.name}".replace(".", "-") for index, folder in enumerate(folders)]
    model = PeftModel.from_pretrained(base, folders[0], adapter_name=names[0])
    for folder, name in zip(folders[1:], names[1:], strict=True):
        model.load_adapter(folder, adapter_name=name)
    return model


def generate(title: str, model: Any, tokenizer: Any, prompt: str, new_tokens: int) -> None:
    names = ["__base__", *model.peft_config]
    batch = tokenizer([prompt] * len(names), return_tensors="pt").to(model.device)
    model.generate(**batch, adapter_names=names, max_new_tokens=2)  # compiles, on a GPU

    start = time.perf_counter()
    tokens = model.generate(
        **batch, adapter_names=names, max_new_tokens=new_tokens, do_sample=False
    )
    texts = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    print(f"{title}, on {model.device}: {time.perf_counter() - start:.2f} s")
    for name, text in zip(names, texts, strict=True):
        print(f"  {name:14} {text!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Generate with an adapter per row.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--adapter", action="append", type=Path, help="a folder saved by PEFT")
    parser.add_argument("--prompt", default="The best way to learn a language is")
    parser.add_argument("--new-tokens", type=int, default=16)
    args = parser.parse_args()
    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("tilewright").setLevel(logging.INFO)

    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    base: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    with tempfile.TemporaryDirectory() as root:
        model = load(base, args.adapter or save_random_adapters(base, Path(root))).to(device)

    generate("PEFT", model, tokenizer, args.prompt, args.new_tokens)
    accelerate(model)
    generate("tilewright", model, tokenizer, args.prompt, args.new_tokens)


if __name__ == "__main__":
    main()
