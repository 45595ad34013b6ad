"""Other libraries' kernels, and the cases on which each is timed beside ours.

A rival is a function from a case's sets of inputs to a step for each, as `kernels/workload.py`
describes them. It imports its library, and does whatever an engine would do once for all layers,
such as laying out weights or routing tokens. Only the steps are timed.
"""

import importlib.metadata
import importlib.util
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from kernels.workload import Step
from tools.bench.rivals import (
    gated_delta_net,
    gated_delta_rule,
    gemm,
    grouped_gemm,
    indexer,
    indexer_prolog,
    indexer_topk,
    int4,
    kda,
    lora,
    lora_moe,
    qknorm_rope,
)

SetUp = Callable[[Sequence[Any]], Sequence[Step]]


class Library(NamedTuple):
    title: str
    module: str
    distribution: str

    def installed(self) -> bool:
        return importlib.util.find_spec(self.module) is not None

    def version(self) -> str:
        try:
            return importlib.metadata.version(self.distribution)
        except importlib.metadata.PackageNotFoundError:
            return "(version unknown)"


class Contest(NamedTuple):
    op: str
    cases: str  # a regular expression for the start of their names
    rivals: dict[str, SetUp]  # by their names in `LIBRARIES`


LIBRARIES = {
    "vllm": Library("vLLM", "vllm", "vllm"),
    "vllm_drafts": Library("vLLM for drafts", "vllm", "vllm"),
    "deepgemm": Library("DeepGEMM", "vllm", "vllm"),
    "deepgemm_masked": Library("DeepGEMM masked", "vllm", "vllm"),
    "marlin": Library("Marlin", "vllm", "vllm"),
    "machete": Library("Machete", "vllm", "vllm"),
    "sglang": Library("SGLang", "sglang", "sglang"),
    "fla": Library("FLA", "fla", "fla-core"),
    "flashqla": Library("FlashQLA", "flash_qla", "flash-qla"),
    "flashinfer": Library("FlashInfer", "flashinfer", "flashinfer-python"),
    "cublas": Library("cuBLAS", "torch", "torch"),
    "grouped_mm": Library("torch._grouped_mm", "torch", "torch"),
    "compile": Library("torch.compile", "torch", "torch"),
}

_GROUPED: dict[str, SetUp] = {"deepgemm": grouped_gemm.deepgemm, "vllm": grouped_gemm.vllm}
_GROUPED_BF16 = _GROUPED | {"grouped_mm": grouped_gemm.grouped_mm}
_MASKED, _UNDER_1000_TOKENS = {"deepgemm_masked": grouped_gemm.deepgemm_masked}, r".*t\d{1,3}$"

# A case is in the first contest that it matches, and some are in none.
CONTESTS = [
    Contest("LoRA with its layer", "lora/linear", {"vllm": lora.vllm, "sglang": lora.sglang}),
    Contest("LoRA on experts", "lora/moe", {"sglang": lora_moe.sglang}),
    Contest("Multi-LoRA", "lora/", {"vllm": lora.vllm, "sglang": lora.sglang}),
    Contest(
        "Delta rule, prefill",
        "gated_delta_rule/prefill",
        {
            "fla": gated_delta_rule.fla_prefill,
            "flashqla": gated_delta_rule.flashqla_prefill,
            "flashinfer": gated_delta_rule.flashinfer_prefill,
        },
    ),
    Contest(
        "Delta rule, decode",
        "gated_delta_rule/decode",
        {"fla": gated_delta_rule.fla_decode, "flashinfer": gated_delta_rule.flashinfer_decode},
    ),
    Contest(
        "Delta net, prefill",
        "gated_delta_rule/net_prefill(?!.*cached)",
        {"vllm": gated_delta_net.vllm_prefill},
    ),
    Contest(
        "Delta net, step",
        "gated_delta_rule/net_step.*drafts",
        {"vllm_drafts": gated_delta_net.vllm_drafts},
    ),
    Contest(
        "Delta net, step",
        "gated_delta_rule/net_step(?!.*records)",
        {"vllm": gated_delta_net.vllm_step, "vllm_drafts": gated_delta_net.vllm_drafts},
    ),
    Contest("KDA, prefill", "gated_delta_rule/kda_prefill.*unbounded", {"fla": kda.fla_prefill}),
    Contest(
        "KDA, prefill",
        "gated_delta_rule/kda_prefill",
        {"fla": kda.fla_prefill, "vllm": kda.vllm_prefill},
    ),
    Contest(
        "KDA, decode",
        "gated_delta_rule/kda_decode",
        {"fla": kda.fla_decode, "vllm": kda.vllm_decode},
    ),
    Contest("QK-norm + RoPE", "qknorm_rope/(?!.*store|rms_norm)", {"sglang": qknorm_rope.sglang}),
    Contest("GEMM", "gemm/bf16", {"cublas": gemm.cublas, "deepgemm": gemm.deepgemm}),
    Contest("GEMM", "gemm/(batched|fp8|int8)", {"cublas": gemm.cublas}),
    Contest("GEMM, scaled fp8", "gemm/scaled_fp8", {"vllm": gemm.vllm}),
    Contest("GEMM, scaled int8", "gemm/scaled_int8", {"vllm": gemm.vllm}),
    Contest(
        "GEMM, block fp8",
        "gemm/block_fp8",
        {"cublas": gemm.cublas_in_blocks, "deepgemm": gemm.deepgemm_in_blocks, "vllm": gemm.vllm},
    ),
    Contest("GEMM, int4", "gemm/int4", {"marlin": int4.marlin, "machete": int4.machete}),
    Contest("Grouped GEMM", f"gemm/grouped_bf16{_UNDER_1000_TOKENS}", _GROUPED_BF16 | _MASKED),
    Contest("Grouped GEMM", "gemm/grouped_bf16", _GROUPED_BF16),
    Contest("Grouped GEMM, fp8", f"gemm/grouped_e4m3{_UNDER_1000_TOKENS}", _GROUPED | _MASKED),
    Contest("Grouped GEMM, fp8", "gemm/grouped_e4m3", _GROUPED),
    Contest(
        "Indexer, prolog in fp8", "indexer/prolog_fp8_sglang", {"sglang": indexer_prolog.sglang}
    ),
    Contest(
        "Indexer, prolog in fp8, unmixed", "indexer/prolog_fp8_vllm", {"vllm": indexer_prolog.vllm}
    ),
    Contest("Indexer, prolog", "indexer/prolog", {"compile": indexer.compiled_prolog}),
    Contest(
        "Indexer, top-k in fp8",
        "indexer/topk_fp8",
        {"vllm": indexer_topk.vllm, "sglang": indexer_topk.sglang},
    ),
    Contest("Indexer, top-k", "indexer/topk", {"compile": indexer.compiled_topk}),
]


def versions(names: Sequence[str]) -> dict[str, str]:
    """Of what all contenders stand on, and of the named libraries that are not part of torch."""
    found = {"torch": str(torch.__version__)}
    if torch.version.cuda:
        found["CUDA"] = torch.version.cuda
    for library in [Library("Triton", "triton", "triton"), *(LIBRARIES[name] for name in names)]:
        if library.module != "torch" and library.installed():
            package = LIBRARIES.get(library.module, library)  # vLLM ships several
            found[package.title] = package.version()
    return found


def contest_of(case: str) -> Contest | None:
    return next((contest for contest in CONTESTS if re.match(contest.cases, case)), None)


def entrants(case: str, names: Sequence[str]) -> dict[str, SetUp]:
    """Those of the named libraries that serve a case, by their titles."""
    contest = contest_of(case)
    rivals = contest.rivals if contest else {}
    return {LIBRARIES[name].title: set_up for name, set_up in rivals.items() if name in names}
