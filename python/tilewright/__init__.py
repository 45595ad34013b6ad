"""Fast, deterministic inference kernels for LLM engines."""

from tilewright._runtime.modes import set_batch_invariant
from tilewright._runtime.warmup import warmup
from tilewright.ops.gated_delta_rule.api import chunk_gated_delta_rule, recurrent_gated_delta_rule
from tilewright.ops.gated_delta_rule.kda.api import chunk_kda, recurrent_kda
from tilewright.ops.gated_delta_rule.net.api import gated_delta_prefill, gated_delta_step
from tilewright.ops.gated_delta_rule.plan import GatedDeltaPlan
from tilewright.ops.gated_delta_rule.tables import CHUNK as GATED_DELTA_CHUNK
from tilewright.ops.gated_delta_rule.validate import GATED_DELTA_MAX_HEAD_DIM
from tilewright.ops.gemm.api import gemm
from tilewright.ops.gemm.config import GemmConfig
from tilewright.ops.gemm.experts.api import moe_experts
from tilewright.ops.gemm.gated.api import gated_activation
from tilewright.ops.gemm.grouped.api import grouped_gemm
from tilewright.ops.gemm.int4.weights import Int4Weights
from tilewright.ops.gemm.quantize.api import quantize_fp8
from tilewright.ops.gemm.routing.api import combine_experts, sort_by_expert
from tilewright.ops.indexer.api import indexer_prolog
from tilewright.ops.indexer.topk.api import indexer_topk
from tilewright.ops.indexer.weights import IndexerWeights
from tilewright.ops.lora.api import lora_apply, lora_expand, lora_shrink
from tilewright.ops.lora.linear.api import lora_linear
from tilewright.ops.lora.moe.api import lora_moe_apply
from tilewright.ops.lora.moe.plan import MoeLoraPlan
from tilewright.ops.lora.plan import LoraPlan
from tilewright.ops.lora.validate import LORA_MAX_RANK
from tilewright.ops.qknorm_rope.api import qknorm_rope, qknorm_rope_store
from tilewright.ops.qknorm_rope.norm.api import rms_norm
from tilewright.ops.qknorm_rope.validate import QKNORM_ROPE_MAX_HEAD_DIM

__version__ = "0.2.0"

__all__ = [
    "GATED_DELTA_CHUNK",
    "GATED_DELTA_MAX_HEAD_DIM",
    "LORA_MAX_RANK",
    "QKNORM_ROPE_MAX_HEAD_DIM",
    "GatedDeltaPlan",
    "GemmConfig",
    "IndexerWeights",
    "Int4Weights",
    "LoraPlan",
    "MoeLoraPlan",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "combine_experts",
    "gated_activation",
    "gated_delta_prefill",
    "gated_delta_step",
    "gemm",
    "grouped_gemm",
    "indexer_prolog",
    "indexer_topk",
    "lora_apply",
    "lora_expand",
    "lora_linear",
    "lora_moe_apply",
    "lora_shrink",
    "moe_experts",
    "qknorm_rope",
    "qknorm_rope_store",
    "quantize_fp8",
    "recurrent_gated_delta_rule",
    "recurrent_kda",
    "rms_norm",
    "set_batch_invariant",
    "sort_by_expert",
    "warmup",
]

# A pickle names a class by its module, so this keeps pickles loading wherever a class moves.
for _class in (GatedDeltaPlan, GemmConfig, IndexerWeights, Int4Weights, LoraPlan, MoeLoraPlan):
    _class.__module__ = __name__
