"""The layers that we serve, by the names of their classes, so that we import no model."""

from collections.abc import Callable
from functools import partial

from tilewright.integrations.transformers._attention import Attention, Style
from tilewright.integrations.transformers._delta_net import InterleavedDeltaNet, SplitDeltaNet
from tilewright.integrations.transformers._indexer import Indexer
from tilewright.integrations.transformers._kda import KimiDeltaAttention
from tilewright.integrations.transformers._patch import Patch
from tilewright.integrations.transformers._rotation import ZERO_CENTERED

_QWEN3_5 = Style(ZERO_CENTERED, rotary="TextRotaryEmbedding", mrope=True)

LAYERS: dict[str, Callable[..., Patch]] = {
    "DeepseekV32Indexer": Indexer,
    "Gemma3Attention": partial(Attention, Style(ZERO_CENTERED, rope_by_layer_type=True)),
    "Glm4MoeAttention": partial(Attention, Style()),
    "GlmMoeDsaIndexer": Indexer,
    "KimiLinearDeltaAttention": KimiDeltaAttention,
    "Qwen3Attention": partial(Attention, Style()),
    "Qwen3MoeAttention": partial(Attention, Style()),
    "Qwen3NextAttention": partial(Attention, Style(ZERO_CENTERED)),
    "Qwen3NextGatedDeltaNet": InterleavedDeltaNet,
    "Qwen3VLMoeTextAttention": partial(Attention, Style(mrope=True)),
    "Qwen3VLTextAttention": partial(Attention, Style(mrope=True)),
    "Qwen3_5Attention": partial(Attention, _QWEN3_5),
    "Qwen3_5GatedDeltaNet": SplitDeltaNet,
    "Qwen3_5MoeAttention": partial(Attention, _QWEN3_5),
    "Qwen3_5MoeGatedDeltaNet": SplitDeltaNet,
}

# Models that have all of those layers between them, and what their configs need for that.
MODEL_TYPES: dict[str, dict[str, object]] = {
    "deepseek_v32": {},
    "gemma3_text": {},
    "glm4_moe": {"use_qk_norm": True},
    "glm_moe_dsa": {},
    "kimi_linear": {},
    "qwen3": {},
    "qwen3_moe": {},
    "qwen3_next": {},
    "qwen3_vl_moe_text": {},
    "qwen3_vl_text": {},
    "qwen3_5_moe_text": {},
    "qwen3_5_text": {},
}

# The models around the gated delta nets, whose positions show where packed samples start.
HYBRID_MODELS = ("Qwen3NextModel", "Qwen3_5TextModel", "Qwen3_5MoeTextModel")
