"""The indexer's sweep, at GLM-5's sizes, in int8 and in the engines' fp8."""

from dataclasses import replace
from functools import partial

from kernels.indexer.cases import GLM5, prolog_fp8_workload, prolog_workload, topk_workload
from kernels.workload import TOKENS, Benchmarks, point

_TOKENS = (1, 8, 33, 257, 2049, 8191, 32768)
_BATCHES = (1, 7, 33, 128)

# The plain formulas, the rival in int8, know only this pairing of the rotated values. They also
# need contexts that fill their pages, and that leave the first query at least `top_k` keys.
_MODEL = replace(GLM5, is_neox=True)
_PREFILL_KEYS, _DECODE_KEYS, _LONG_DECODE_KEYS = 40 * 1024, 8 * 1024, 64 * 1024
_PROLOGS = {tokens: replace(_MODEL, tokens=tokens) for tokens in _TOKENS}
_topk = partial(topk_workload, heads=_MODEL.heads)

SWEEP: Benchmarks = {
    **{point("prolog_glm5", n): partial(prolog_workload, case) for n, case in _PROLOGS.items()},
    **{point("topk_prefill_glm5_40k", n): partial(_topk, 1, n, _PREFILL_KEYS) for n in _TOKENS},
    **{point("topk_decode_glm5_8k", n): partial(_topk, n, 1, _DECODE_KEYS) for n in _BATCHES},
    **{
        point(f"prolog_fp8_{engine}_glm5", n): partial(prolog_fp8_workload, engine, GLM5, n)
        for engine in ("sglang", "vllm")
        for n in TOKENS
    },
    **{
        point("topk_fp8_prefill_glm5_40k", n): partial(_topk, 1, n, _PREFILL_KEYS, fp8=True)
        for n in TOKENS
    },
    **{
        point(f"topk_fp8_decode_glm5_{keys // 1024}k", n): partial(_topk, n, 1, keys, fp8=True)
        for keys in (_DECODE_KEYS, _LONG_DECODE_KEYS)
        for n in _BATCHES
    },
}
