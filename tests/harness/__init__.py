"""Checks that every op must pass, written once.

Most take a `step` and its `inputs`: a function that calls the op, and a dict of its keyword
arguments, in which tensors may sit inside lists and tuples. They run the step on copies, and take
as its outcome every input tensor after the call, and whatever it returns:

    def step(x, y):
        tilewright.some_op(x, y, backend=backend)

    harness.assert_repeatable(step, {"x": x, "y": y})
"""

from tests.harness.buffers import LAYOUTS, Guards, far_apart
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.compilation import assert_compiles_whole, assert_opcheck, count_compilations
from tests.harness.execution import (
    assert_follows_stream,
    assert_graph_replays,
    assert_never_syncs,
    assert_refused,
    assert_repeatable,
    assert_runs_in_a_new_thread,
    outcome,
    replay_of,
    scratch_bytes,
)
from tests.harness.settings import ON_GPU, batch_invariant, check_indices, sample

__all__ = [
    "LAYOUTS",
    "ON_GPU",
    "Guards",
    "assert_compiles_whole",
    "assert_follows_stream",
    "assert_graph_replays",
    "assert_never_syncs",
    "assert_opcheck",
    "assert_refused",
    "assert_repeatable",
    "assert_runs_in_a_new_thread",
    "assert_same_bits",
    "assert_within",
    "batch_invariant",
    "check_indices",
    "count_compilations",
    "far_apart",
    "outcome",
    "replay_of",
    "sample",
    "scratch_bytes",
]
