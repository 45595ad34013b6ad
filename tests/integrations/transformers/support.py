"""Small models with random weights, and ways to compare their logits."""

import copy
import inspect

import torch
import transformers

from tilewright.integrations.transformers import accelerate, restore

_ARGUMENTS = inspect.signature(transformers.Qwen3Model.forward).parameters
CACHE = "cache" if "cache" in _ARGUMENTS else "past_key_values"

VOCABULARY = 128
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "pad_token_id": 0,
    "eos_token_id": None,
    "initializer_range": 0.1,
}
# Every token takes every expert, so that no rounding can change its route.
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
SHARED_EXPERT = {"shared_expert_intermediate_size": 32}
PARTIAL_ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
MROPE = {"rope_parameters": PARTIAL_ROPE | {"mrope_section": [3, 3, 2]}}
FAMILIES = {
    "qwen3": (transformers.Qwen3Config, {}),
    "qwen3_moe": (transformers.Qwen3MoeConfig, EXPERTS),
    "qwen3_next": (transformers.Qwen3NextConfig, HYBRID | EXPERTS | SHARED_EXPERT),
    "qwen3_5": (transformers.Qwen3_5TextConfig, HYBRID | MROPE),
    "qwen3_5_moe": (transformers.Qwen3_5MoeTextConfig, HYBRID | MROPE | EXPERTS | SHARED_EXPERT),
}
REAL_HEADS = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2}


@torch.no_grad()
def unsettle(model):
    """Fresh norms are all alike and fresh states forget at once, which would hide mistakes."""
    for name, weight in model.named_parameters():
        if name.endswith(("q_norm.weight", "k_norm.weight", "o_norm.weight")):
            weight += 0.3 * torch.randn_like(weight)
        elif name.endswith("A_log"):
            weight.uniform_(-5, -1)
        elif name.endswith(("dt_bias", "conv1d.weight")):
            weight.normal_(std=0.5)
    return model.eval()


def build(config, device, dtype=torch.float16, attention="sdpa"):
    has_vision = hasattr(config, "vision_config")
    auto = (
        transformers.AutoModelForImageTextToText
        if has_vision
        else transformers.AutoModelForCausalLM
    )
    options = {"attn_implementation": attention, "experts_implementation": "eager"}
    return unsettle(auto.from_config(config, dtype=dtype, **options)).to(device)


def qwen(family, device, dtype=torch.float16, attention="sdpa", **options):
    kind, own = FAMILIES[family]
    return build(kind(**copy.deepcopy(COMMON | own | options)), device, dtype, attention)


def tokens(model, rows, length):
    generator = torch.Generator().manual_seed(length)
    return torch.randint(1, VOCABULARY, (rows, length), generator=generator).to(model.device)


@torch.no_grad()
def logits(model, pieces=(9, 1, 1), padding=(0, 0), **options):
    """Feeds left-padded rows in pieces through one cache. Returns the real tokens' logits."""
    ids = tokens(model, len(padding), sum(pieces))
    mask = torch.arange(sum(pieces)) >= torch.tensor(padding)[:, None]
    mask = mask.to(model.device)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    cache, outputs, done = options.pop("cache", None), [], 0
    for length in pieces:
        span = slice(done, done + length)
        done += length
        if any(padding):
            options |= {"attention_mask": mask[:, :done].long(), "position_ids": positions[:, span]}
        output = model(ids[:, span], **{CACHE: cache}, use_cache=True, **options)
        cache = output[CACHE]
        outputs.append(output.logits)
    return torch.cat(outputs, dim=1)[mask]


def worst_token(got, expected):
    """The largest relative error of any token, so that one wrong step cannot hide among others."""
    got, expected = got.double(), expected.double()
    return float(((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def assert_close(got, expected):
    assert got.dtype == expected.dtype
    assert worst_token(got, expected) < TOLERANCE[got.dtype]


def assert_matches(model, run=logits, backend=None):
    expected = run(restore(model))
    assert_close(run(accelerate(model, backend=backend)), expected)


def delta_net(model):
    return model.model.layers[0].linear_attn


def attention(model):
    return model.model.layers[1].self_attn


def notes(caplog):
    return [message for message in caplog.messages if "left to transformers" in message]
