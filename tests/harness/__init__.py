"""Checks that every op must pass, written once. `contract.py` makes a suite of them.

Most take a `step` and its `inputs`: a function that calls the op, and a dict of its keyword
arguments, in which tensors may sit inside lists and tuples. They run the step on copies, and take
as its outcome every input tensor after the call, and whatever it returns:

    def step(x, y):
        tilewright.some_op(x, y, backend=backend)

    harness.assert_repeatable(step, {"x": x, "y": y})
"""

# ruff: noqa: F401
from tests.harness.buffers import LAYOUTS, Guards, among_guards, far_apart
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.compilation import (
    assert_compiles_whole,
    assert_opcheck,
    assert_warms_up,
    compiles_nothing,
)
from tests.harness.execution import (
    assert_chain_keeps_its_order,
    assert_follows_stream,
    assert_graph_replays,
    assert_never_syncs,
    assert_refused,
    assert_repeatable,
    assert_runs_in_a_new_thread,
    outcome,
    replay_of,
    run_python,
    scratch_bytes,
)
from tests.harness.settings import (
    ON_GPU,
    batch_invariant,
    check_indices,
    cuda_kernels,
    gpu_kernels,
    kernels_only,
    sample,
)
