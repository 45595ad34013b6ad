"""Weights that are packed with `copy=False`."""

import pytest
import torch

import tilewright
from kernels.indexer.fp8 import E4M3, Case, make_inputs
from kernels.indexer.inputs import Case as Sizes
from tests import harness
from tests.indexer.support import prolog_step
from tilewright.ops.indexer import layout

pytestmark = pytest.mark.backends("cuda", "triton", "torch")


def make(device, seed=0, operands=E4M3):
    sizes = Sizes(tokens=3, hidden=256, rank=256, heads=16, hadamard=None)
    return make_inputs(Case(sizes, operands, whole=True), device, seed)


def as_in_a_checkpoint(w):
    wk, w_proj = torch.cat([w.wk.T, w.w_proj.T]).T.split([w.wk.shape[1], w.w_proj.shape[1]], 1)
    gamma, beta = torch.stack([w.ln_gamma, w.ln_beta]).float()
    w_qb, scale = (None if t is None else t.T.contiguous().T for t in (w.w_qb, w.w_qb_scale))
    return w._make([w_qb, scale, wk, w_proj, gamma, beta, None, None])


@pytest.mark.parametrize("operands", [E4M3, torch.bfloat16], ids=str)
def test_calls_see_later_writes(operands, backend, device):
    inputs, held = make(device, 1, operands), as_in_a_checkpoint(make(device, 2, operands)["w"])
    w = tilewright.IndexerWeights.pack(*held, copy=False, backend=backend)
    for old, new in zip(held, inputs["w"], strict=True):
        if old is not None:
            old.copy_(new)

    def in_place(**given):
        return tilewright.indexer_prolog(**given | {"w": w}, backend=backend)

    harness.assert_same_bits(
        harness.outcome(in_place, inputs), harness.outcome(prolog_step(backend), inputs)
    )


@pytest.mark.backends("cuda", "triton")
@pytest.mark.parametrize(
    ("name", "spoil", "named"),
    [
        ("w_qb", torch.Tensor.contiguous, "w_qb"),
        ("w_qb_scale", torch.Tensor.contiguous, "w_qb_scale"),
        ("w_proj", torch.Tensor.clone, "wk"),
        ("ln_beta", torch.Tensor.bfloat16, "ln_gamma"),
        ("hadamard_k", lambda _: torch.eye(128).bfloat16(), "hadamard_k"),
    ],
)
def test_a_weight_that_would_be_copied_is_refused(name, spoil, named, backend, device):
    w = as_in_a_checkpoint(make(device)["w"])
    w = w._replace(**{name: spoil(getattr(w, name)).to(device)})
    with pytest.raises(ValueError, match=f"{named} must be laid out as the {backend} back end"):
        tilewright.IndexerWeights.pack(*w, copy=False, backend=backend)


@pytest.mark.backends("cuda", "triton")
@pytest.mark.parametrize("copy", [False, True])
def test_only_copies_may_be_read_ahead_of_their_turn(copy, backend, device):
    held = as_in_a_checkpoint(make(device)["w"])
    w = tilewright.IndexerWeights.pack(*held, copy=copy, backend=backend)
    assert layout.is_copied(w.plain.w_qb) == copy
