"""Steps that keep records of their drafts, against steps that keep a state for each."""

from functools import partial
from random import Random

import pytest
import torch

from kernels.gated_delta_rule import net_cases
from kernels.gated_delta_rule.cases import ROUNDING_TOLERANCE
from kernels.gated_delta_rule.net_cases import Case
from tests import harness
from tests.gated_delta_rule.net_support import TOKENS, check, check_guarded, make, run, some_tokens
from tests.gated_delta_rule.support import BF16, FP16, FP32, NAN, assert_close
from tests.harness.execution import copied


def speculate(backends, reference, device, drafts, pool, sequences=3, **shape):
    """Yields what each step with records gave, and what `reference` gave with a row for each draft.

    The last step has no tokens, and yields the settled rows.
    """
    random = Random(drafts)
    case = Case((drafts,) * sequences, drafts=drafts, state_dtype=pool, **shape)
    plain, integers = make(case, device), partial(torch.tensor, device=device)
    rows, accepted = plain["state_indices"], integers([1] * sequences)
    ours = copied(plain) | {"state_indices": rows[:, 0]}
    ours["draft_records"] = make(case, device, records=True)["draft_records"].fill_(NAN)
    *stepping, settling = backends
    for seed, backend in enumerate(stepping):
        lengths = [drafts, *(random.randint(1, drafts) for _ in range(sequences - 1))]
        new = make(case, device, seed + 1, lengths=tuple(lengths))
        step = {name: new[name] for name in (*TOKENS, "cu_seqlens")}
        step["num_accepted_tokens"] = accepted
        yield run(backend, **ours | step), reference(**plain | step)
        accepted = integers([drafts, *(random.randint(1, length) for length in lengths[1:])])

    nothing = {"cu_seqlens": integers([0] * (sequences + 1)), "num_accepted_tokens": accepted}
    run(settling, **some_tokens(ours, slice(0)) | nothing)
    for own, count in zip(rows.tolist(), accepted.tolist(), strict=True):
        yield ours["state"][own[0]], plain["state"][own[count - 1]]
        history = plain["conv_state"][own[0], :, count - 1 : count + 2]
        yield ours["conv_state"][own[0], :, :3], history


def oracle(**inputs):
    o, inputs["conv_state"][:], inputs["state"][:] = net_cases.expected(inputs)
    return o


@pytest.mark.sanitizer
@pytest.mark.parametrize(("drafts", "pool"), [(1, FP32), (2, FP16), (4, FP32), (8, BF16)], ids=str)
def test_steps_with_random_acceptance(backend, device, drafts, pool):
    shape = {"heads": 2, "value_heads": 6} if harness.ON_GPU else {"sequences": 2}
    for got, right in speculate([backend] * 4, oracle, device, drafts, pool, **shape):
        assert_close(got, right.double(), max(ROUNDING_TOLERANCE[x] for x in (got.dtype, pool)))


@harness.kernels_only
def test_back_ends_read_each_others_records(backend, device):
    for got, right in speculate([backend, "torch"] * 2, oracle, device, 3, FP32):
        assert_close(got, right.double(), ROUNDING_TOLERANCE[got.dtype])


@harness.kernels_only
@pytest.mark.parametrize("pool", [FP32, BF16] if harness.ON_GPU else [BF16], ids=str)
@pytest.mark.parametrize("sequences", [2, 150] if harness.ON_GPU else [2])
def test_records_give_the_bits_of_a_state_for_each_token(backend, device, pool, sequences):
    with harness.batch_invariant():
        for pair in speculate([backend] * 3, partial(run, backend), device, 4, pool, sequences):
            harness.assert_same_bits(*pair)


@pytest.mark.sanitizer
def test_padding_keeps_its_records(backend, device):
    """Sequence 0 is live and 1 settles. The others lack a row, or have a bad count or length."""
    inputs = make(Case((2, 0, 2, 2, 2, 2, 4, 0), drafts=3, records=True), device)
    inputs |= {
        "state_indices": torch.tensor([1, 2, 0, 8, 3, 4, 5, 6], device=device),
        "num_accepted_tokens": torch.tensor([2, 3, 2, 2, 0, 4, 2, 1], device=device),
        "draft_records": inputs["draft_records"][:8],
        "null_index": 0,
    }
    inputs["draft_records"][1, 1] = inputs["draft_records"][3:] = NAN
    o = check_guarded(backend, inputs)
    assert o.flatten(1).any(1).nonzero()[:, 0].tolist() == [0, 1]


@harness.gpu_kernels
def test_the_most_drafts_and_heads_fit(backend, device):
    check(backend, make("records", device, lengths=(8, 0, 3), drafts=8, value_heads=32))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("draft_records", lambda x: x.bfloat16(), "draft_records must be torch.float32"),
        ("draft_records", lambda x: x[..., 1:], r"draft_records must be of shape \[rows, S - 1, "),
        ("draft_records", lambda x: x.tolist(), "draft_records must be a"),
        ("draft_records", lambda x: x.repeat(1, 3, 1), "the records in a row of draft_records"),
        ("conv_state", lambda x: x[..., :5], "the columns of conv_state must be at least 6, got 5"),
        (
            "state_indices",
            lambda x: x[:, None].repeat(1, 4),
            r"state_indices must be of shape \[5\]",
        ),
    ],
)
def test_what_does_not_fit_is_refused(device, name, spoil, message):
    inputs = make("records", device)
    inputs[name] = spoil(inputs[name])
    errors = (ValueError, TypeError)
    harness.assert_refused(partial(run, None), inputs, errors, f"^gated_delta_step: {message}")
