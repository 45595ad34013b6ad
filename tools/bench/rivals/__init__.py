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

from kernels.gemm.cases import library_product
from kernels.workload import Step
from tools.bench.rivals import (
    gated_delta_rule,
    indexer,
    indexer_prolog,
    indexer_topk,
    lora,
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
    "sglang": Library("SGLang", "sglang", "sglang"),
    "fla": Library("FLA", "fla", "fla-core"),
    "flashqla": Library("FlashQLA", "flash_qla", "flash-qla"),
    "flashinfer": Library("FlashInfer", "flashinfer", "flashinfer-python"),
    "cublas": Library("cuBLAS", "torch", "torch"),
    "compile": Library("torch.compile", "torch", "torch"),
}

CONTESTS = [
    Contest("LoRA with its layer", "lora/linear", {"vllm": lora.vllm, "sglang": lora.sglang}),
    Contest("Multi-LoRA", "lora/(?!moe)", {"vllm": lora.vllm, "sglang": lora.sglang}),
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
    # Cases that a rival could serve only with help from other kernels are in no contest.
    Contest("QK-norm + RoPE", "qknorm_rope/(?!.*store)", {"sglang": qknorm_rope.sglang}),
    Contest(
        "GEMM",
        "gemm/(?!experts|fused|grouped|mixed|quantize|int4)",
        {"cublas": lambda sets: [*map(library_product, sets)]},
    ),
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
            found[library.title] = library.version()
    return found


def contest_of(case: str) -> Contest | None:
    return next((contest for contest in CONTESTS if re.match(contest.cases, case)), None)


def entrants(case: str, names: Sequence[str]) -> dict[str, SetUp]:
    """Those of the named libraries that serve a case, by their titles."""
    contest = contest_of(case)
    rivals = contest.rivals if contest else {}
    return {LIBRARIES[name].title: set_up for name, set_up in rivals.items() if name in names}
