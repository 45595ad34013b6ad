"""A few layers of each family that `accelerate` serves in transformers, with random weights.

Dense MLPs do the arithmetic of the active experts, with no routing to upset the logits.
"""

from typing import Any, NamedTuple

import torch
import transformers


class Family(NamedTuple):
    """A released model's sizes. At another width, the MLP and the counts of heads follow."""

    width: int
    scaled: dict[str, int]
    fixed: dict[str, Any]


def _sizes(mlp: int, heads: int, kv_heads: int, **others: int) -> dict[str, int]:
    counts = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"intermediate_size": mlp, **counts, **others}


_MAX_LAYERS = 256
_DENSE = {"first_k_dense_replace": _MAX_LAYERS}
_DELTA_NET = {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
_UNUSED_TOWER = {"depth": 1, "hidden_size": 32, "num_heads": 2, "deepstack_visual_indexes": []}

# By transformers' `model_type`. What is not given is its default.
FAMILIES = {
    "deepseek_v32": Family(7168, _sizes(18432, 128, 128), _DENSE),
    "gemma3_text": Family(2560, _sizes(10240, 8, 4), {"head_dim": 256, "sliding_window": 1024}),
    "glm4_moe": Family(5120, _sizes(13824, 96, 8), _DENSE | {"head_dim": 128, "use_qk_norm": True}),
    "glm_moe_dsa": Family(6144, _sizes(18432, 64, 64), _DENSE),
    "kimi_linear": Family(2304, _sizes(9216, 32, 32, linear_num_heads=32), _DENSE),
    "qwen3": Family(4096, _sizes(12288, 32, 8), {"head_dim": 128}),
    "qwen3_5_text": Family(4096, _sizes(12288, 16, 4, **_DELTA_NET), {"head_dim": 256}),
    "qwen3_next": Family(
        2048, _sizes(5632, 16, 2, **_DELTA_NET), {"head_dim": 256, "num_experts": 0}
    ),
    "qwen3_vl": Family(4096, _sizes(12288, 32, 8), {"head_dim": 128}),
}


def build(name: str, width: int | None, layers: int, device: torch.device) -> Any:
    """In bf16. Every fourth layer of a hybrid is full attention."""
    family = FAMILIES[name]
    width = width or family.width
    options = family.fixed | {"hidden_size": width, "num_hidden_layers": layers}
    options |= {key: max(size * width // family.width, 1) for key, size in family.scaled.items()}
    options |= {
        "vocab_size": 1024,
        "pad_token_id": None,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    auto: Any = transformers.AutoModelForCausalLM
    if name == "kimi_linear":
        period = ["linear_attention"] * 3 + ["full_attention"]
        options["layer_types"] = [period[layer % 4] for layer in range(layers)]
    elif name == "qwen3_vl":
        auto = transformers.AutoModelForImageTextToText
        options = {"text_config": options, "vision_config": _UNUSED_TOWER}
    config = transformers.AutoConfig.for_model(name, **options)
    with device:
        model = auto.from_config(config, dtype=torch.bfloat16).eval()
    for key, weight in model.named_parameters():
        if key.endswith("conv1d.weight"):  # fresh ones are so small that no rule would show
            torch.nn.init.normal_(weight, std=0.5)
    return model
