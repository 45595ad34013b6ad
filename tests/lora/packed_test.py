"""`packed=True`: one tensor holds the slices of `a`, each from s times the adapter's true rank."""

import pytest
import torch

import tilewright
from kernels.lora.cases import Case
from tests import harness
from tests.lora import support as lora

OPS = ("shrink", "apply")
each_op = pytest.mark.parametrize("op", OPS)
SMALL = Case(9, 1, 4, 16, 32, (8, 24))


def packed_inputs(case, device):
    """For the oracle. Ranks are ragged, full, 0, past R and so on, with NaN past them."""
    choices = torch.tensor([case.rank // 2 + 1, case.rank, 0, case.rank + 5, 1, case.rank // 2])
    ranks = lora.indices(choices[torch.arange(case.adapters) % len(choices)], device)
    return lora.poisoned(lora.mixed_inputs(case, device, ranks=ranks, packed=True))


def test_the_layout_by_hand(backend, device):
    """Row i of each slot holds i + 1 in its first column, so `hidden` names the rows read."""
    a = torch.zeros(3, 12, 8, dtype=torch.bfloat16, device=device)
    a[:, :, 0] = torch.arange(1, 13)
    x, hidden = a.new_ones(3, 8), torch.empty(3, 3, 4, device=device)
    plan, ranks = tilewright.LoraPlan(3, 3, device), lora.indices([1, 3, 4], device)
    lora.update(plan, lora.indices([0, 1, 2], device))
    tilewright.lora_shrink(x, a, hidden, plan, ranks=ranks, packed=True, backend=backend)
    assert hidden.transpose(0, 1).tolist() == [
        [[1, 0, 0, 0], [2, 0, 0, 0], [3, 0, 0, 0]],
        [[1, 2, 3, 0], [4, 5, 6, 0], [7, 8, 9, 0]],
        [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12]],
    ]


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(SMALL, marks=pytest.mark.sanitizer),
        pytest.param(Case(5, 1, 2, 5, 19, (3,) * 6, torch.float16), marks=pytest.mark.sanitizer),
        *(
            pytest.param(case, marks=pytest.mark.gpu)
            for case in (
                Case(32, 1, 8, 16, 4096, (4096, 1024, 1024)),
                Case(128, 1, 6, 64, 4096, (1024, 264), torch.float16),
                Case(40, 1, 6, 512, 1024, (64,) * 5),
                Case(6200, 1, 6, 16, 4096, (1024, 256, 256)),
                Case(2100, 1, 6, 136, 1024, (264,) * 6),
            )
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize("invariant", [False, True] if harness.ON_GPU else [False])
def test_against_the_oracle(case, invariant, backend, device):
    with harness.batch_invariant(invariant):
        lora.assert_right(packed_inputs(case, device), backend, ops=OPS)


def test_without_ranks_the_slices_are_whole(backend, device):
    lora.assert_right(lora.mixed_inputs(SMALL, device, ranks=None, packed=True), backend, ops=OPS)


@pytest.mark.parametrize("layout", ["fused", "transposed"])
def test_a_view(layout, backend, device):
    guards = harness.Guards()

    def place(name, tensor, written):
        view = guards.place(tensor, layout, written=written)
        return view[:, None] if name == "a" else view

    lora.assert_right(packed_inputs(SMALL, device), backend, ops=["apply"], place=place)
    guards.assert_intact()


@harness.gpu_kernels
@pytest.mark.parametrize("tokens", [32, 2100])
def test_a_replay_follows_an_adapter_of_another_rank(tokens, backend, device):
    first = lora.as_given(packed_inputs(Case(tokens, 1, 6, 32, 1024, (256,) * 3), device))
    later = first | {name: first[name].flip(0) for name in ("a", "ranks", "scale")}
    later["b"] = [b.flip(0) for b in first["b"]]
    harness.assert_graph_replays(lora.make_step("apply", backend, first), first, later)


@each_op
@pytest.mark.parametrize("elastic", [False, True])
def test_the_registered_op(op, elastic, device):
    inputs = lora.as_given(packed_inputs(SMALL, device))
    plan = tilewright.LoraPlan(SMALL.adapters, SMALL.tokens, device, elastic=elastic)
    lora.update(plan, inputs["ids"])

    def step(**inputs):
        lora.call(op, None, plan, **inputs)

    harness.assert_compiles_whole(step, inputs)
    if not elastic:
        harness.assert_opcheck(step, lora.as_given(packed_inputs(SMALL, device)))


@each_op
def test_the_option_is_last_in_the_schema(op):
    arguments = getattr(torch.ops.tilewright, f"lora_{op}").default._schema.arguments
    last = [(argument.name, argument.default_value) for argument in arguments[-3:]]
    assert last == [("backend", None), ("idle", None), ("packed", False)]


@pytest.mark.parametrize(
    ("ops", "name", "spoil", "error", "message"),
    [
        (OPS, "a", lambda a: a.chunk(2, 1), TypeError, "packed a must be a tensor, got tuple"),
        (OPS, "a", lambda a: a[:, :16], ValueError, r"packed a must be 32 rows .* 16\), got 16"),
        (OPS, "a", lambda a: a[:3], ValueError, r"packed a must be of shape \[4, S \* R, 32\]"),
        (OPS, "ranks", lambda r: r.expand(2, -1), ValueError, r"ranks must be of shape \[4\]"),
        (OPS, "packed", int, TypeError, "packed must be a bool, got 1"),
        (OPS, "packed", lambda _: False, TypeError, "a must be a list or tuple .* got Tensor"),
        (["apply"], "b", lambda b: b[0], TypeError, "b must be a list or tuple .* got Tensor"),
        (["shrink"], "hidden", lambda h: h[0], ValueError, r"hidden must be of shape \[S, 9, R\]"),
    ],
)
def test_a_bad_argument(ops, name, spoil, error, message, device):
    inputs = lora.as_given(packed_inputs(SMALL, device))
    for op in ops:
        step, spoilt = lora.make_step(op, None, inputs), {**inputs, name: spoil(inputs[name])}
        harness.assert_refused(step, spoilt, error, f"lora_{op}: {message}")
