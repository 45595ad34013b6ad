"""Fast, deterministic inference kernels for LLM engines."""

from tilewright._runtime.modes import set_batch_invariant
from tilewright._runtime.warmup import warmup
from tilewright.gated_delta_rule.api import chunk_gated_delta_rule, recurrent_gated_delta_rule
from tilewright.gated_delta_rule.plan import GatedDeltaPlan
from tilewright.lora.api import lora_apply, lora_expand, lora_shrink
from tilewright.lora.plan import LoraPlan
from tilewright.qknorm_rope.api import qknorm_rope, qknorm_rope_store

__version__ = "0.1.0"

__all__ = [
    "GatedDeltaPlan",
    "LoraPlan",
    "chunk_gated_delta_rule",
    "lora_apply",
    "lora_expand",
    "lora_shrink",
    "qknorm_rope",
    "qknorm_rope_store",
    "recurrent_gated_delta_rule",
    "set_batch_invariant",
    "warmup",
]
