"""The two ops together, on PyPTO's cases and against an indexer that quantises nothing.

Run with -s or -rP to see the figures.
"""

from dataclasses import replace

import pytest
import torch

from kernels.indexer import cases, checks, reference
from kernels.indexer.inputs import Search, make_inputs, make_paging, new_slots
from tests import harness
from tests.indexer import support
from tests.indexer.support import TOKEN_INPUTS, run_prolog, topk_step, whole_sizes

pytestmark = support.on_topk_backends


def step_inputs(case, search, device):
    """The prolog's inputs for the new tokens of `search`, and the rest of the top-k's."""
    paging = make_paging(search, device)
    slots = new_slots(search, paging["block_table"])
    case = replace(case, tokens=len(slots), blocks=paging["block_table"].numel())
    return make_inputs(case, device) | {"slots": slots}, paging | {"top_k": search.top_k}


@pytest.mark.usefixtures("much_memory")
@pytest.mark.parametrize(("sequences", "new", "context"), cases.UPSTREAM)
def test_upstream_case(sequences, new, context, backend, device, interpreted):
    case, search = cases.DEEPSEEK, cases.deepseek_search(sequences, new, context)
    if interpreted:
        case = replace(case, hidden=256, rank=192, heads=2)
        search = cases.deepseek_search(min(sequences, 3), min(new, 6), context // 128)
        search = replace(search, top_k=32)
    elif not whole_sizes():
        case = replace(case, hidden=896, rank=192, heads=8)
        search = replace(cases.deepseek_search(sequences, min(new, 160), context // 16), top_k=128)
    inputs, paging = step_inputs(case, search, device)

    got, expected = run_prolog(inputs, backend), reference.indexer_prolog(**inputs)
    print("\nUpstream tolerances:", checks.upstream_report(got, expected, inputs["slots"]))
    checks.check_prolog(got, expected, inputs["slots"])

    arguments = got._asdict() | paging
    every = 13 if new == 4096 and not harness.ON_GPU else 1
    checks.check_selection(topk_step(backend)(**arguments), arguments, every)


def test_the_keys_agree_with_an_unquantised_indexer(backend, device):
    support.skip_if_interpreted(backend)
    case, length, top_k, queries = replace(cases.DEEPSEEK, hadamard="real"), 16384, 2048, 32
    if not whole_sizes():
        case, length, top_k = replace(case, hidden=256, rank=128, heads=8), 2048, 256
    inputs, paging = step_inputs(case, Search(((length, length),), top_k, page=128), device)
    written = run_prolog(inputs, backend)
    paging["cu_seqlens_q"][1] = queries
    last = [x[-queries:] for x in written[:3]]
    chosen = topk_step(backend)(*last, *written[3:], **paging)

    w = inputs["w"]._replace(hadamard_q=None, hadamard_k=None)
    pieces = zip(*(inputs[name].split(1024) for name in TOKEN_INPUTS[:-1]), strict=True)
    keys = []
    for piece in pieces:
        q, k, weights = reference.project(*piece, w, rounded=lambda values: values)
        keys.append(k[:, 0])
    products = (q[-queries:] @ torch.cat(keys).T).relu()
    scores = (products * weights[-queries:, :, None]).sum(1)
    future = torch.ones_like(scores, dtype=torch.bool).triu(length - queries + 1)
    recall = checks.recall(chosen, scores.masked_fill(future, -torch.inf).topk(top_k).indices)
    print(f"\nRecall of the top {top_k} of {length} keys: {recall:.2%}")
    assert recall > 0.98
