"""A small Llama with random adapters, and ways to compare its logits."""

import copy

import peft
import torch
import transformers
from peft import LoraConfig

from tilewright.integrations.peft import restore

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ADAPTERS = {
    "plain": {"r": 16, "lora_alpha": 32},
    "rs": {"r": 4, "lora_alpha": 4, "use_rslora": True, "target_modules": ["q_proj", "v_proj"]},
    "patterned": {"r": 8, "rank_pattern": {"up_proj": 33}, "alpha_pattern": {"o_proj": 24}},
}
NAMES = ["rs", "plain", "__base__", "patterned", "plain"]
TINY = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4}
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
VOCABULARY = 256
LAYERS = 2
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2}


def lora(**options):
    """Random B as well as A: PEFT's default B is zero, which would hide any mistake."""
    defaults = {"target_modules": PROJECTIONS, "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    return LoraConfig(**defaults | options)


def adapt(base, adapters=ADAPTERS, **shared):
    (first, config), *rest = ((name, lora(**own | shared)) for name, own in adapters.items())
    model = peft.get_peft_model(base, config, adapter_name=first)
    for name, config in rest:
        model.add_adapter(name, config)
    return model.eval()


def llama(device, dtype, sizes=TINY):
    config = transformers.LlamaConfig(
        **sizes,
        num_key_value_heads=sizes["num_attention_heads"] // 4,
        num_hidden_layers=LAYERS,
        vocab_size=VOCABULARY,
        pad_token_id=0,
        eos_token_id=None,
    )
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def prompts(model, rows, length=7):
    generator = torch.Generator().manual_seed(length)
    return torch.randint(3, VOCABULARY, (rows, length), generator=generator).to(model.device)


@torch.no_grad()
def logits(model, names=NAMES, length=7, **options):
    return model(prompts(model, len(names), length), adapter_names=names, **options).logits


def worst_row(got, expected):
    """The largest relative error of any row, so that one wrong adapter cannot hide among others."""
    got, expected = got.double().flatten(1), expected.double().flatten(1)
    return float(((got - expected).norm(dim=1) / expected.norm(dim=1)).max())


def unaccelerated(model):
    """A copy, so that whatever the accelerated model remembers is left in place."""
    return restore(copy.deepcopy(model))


def assert_close(got, expected):
    assert got.dtype == expected.dtype
    assert worst_row(got, expected) < TOLERANCE[got.dtype]


def assert_matches(model, names=NAMES, **options):
    got = logits(model, names, **options)
    assert_close(got, logits(unaccelerated(model), names, **options))
    return got
