"""The plans that the indexer's CUDA kernels get, with no GPU."""

import pytest
import torch

from tilewright._runtime import native
from tilewright.ops.indexer.cuda import schedule
from tilewright.ops.indexer.cuda.schedule import Work
from tilewright.ops.indexer.topk import cuda as topk
from tilewright.ops.indexer.topk import scratch


@pytest.mark.parametrize("hidden", [8, 7168, 1 << 14])
@pytest.mark.parametrize("num_sms", [2, 114, 132])
@pytest.mark.parametrize("is_scaled", [False, True])
def test_plans_fit_the_kernels(is_scaled, hidden, num_sms):
    for tokens in (*range(1, 400, 13), 4097, 32768, 1 << 24):
        work = Work(tokens, hidden, rank=1536, heads=63, is_scaled=is_scaled)
        for invariant in (False, True):
            keys, queries = schedule.choose(work, num_sms, invariant=invariant)
            assert 0 < keys.blocks <= num_sms and keys.rows <= min(tokens, 128)
            assert keys.parts in ((1, work.runs) if invariant else range(1, work.runs + 1))
            assert 768 * tokens * (keys.parts - 1) < 256 << 20
            assert queries.early_blocks < queries.blocks <= num_sms
            assert queries.early_blocks > 0 or queries.head_start == 0
            assert queries.rows <= min(tokens, 64)
            assert queries.double_units <= -(-tokens // queries.rows) // 2 * work.heads


@pytest.mark.parametrize("room", [0, 1, 4097, 655360, scratch.MAX_KEYS])
@pytest.mark.parametrize("num_sms", [2, 132])
def test_the_topks_plans_fit_the_kernels_and_the_scratch(room, num_sms):
    for tokens in (1, 7, 133, 4097, 1 << 30):
        plan = topk.choose(tokens, room, num_sms)
        assert 0 < plan.rows <= tokens and plan.rows * plan.row_bytes <= scratch.SCRATCH_BYTES
        assert plan.row_bytes >= 4 * plan.pitch >= 4 * max(room, 1) and plan.pitch % 64 == 0
        assert plan.cluster in (1, 2, 4, 8, 16)


def test_the_signature_reader_tells_layouts_apart():
    read, x = native.signature_reader("indexer"), torch.zeros(2)
    keys = [read((x, layout, [x]), False) for layout in ("cuda", "triton", "torch", "cuda")]
    assert None not in keys and len(set(keys)) == 3
