"""The indexer refuses bad input before it writes, and says what was wrong."""

import pytest
import torch

import tilewright
from kernels.indexer.inputs import Case, Search, make_inputs, make_search
from tests import harness
from tests.indexer.support import on_topk_backends, pack, prolog_step, topk_step, with_weights
from tilewright._runtime.backend import Declined
from tilewright.ops.indexer import weights


def shorter(x):
    return x[1:]


def narrower(x):
    return x[..., 1:]


def trained(x):
    return x.detach().requires_grad_()


FLOAT, HALF, FLAT = torch.Tensor.float, torch.Tensor.half, torch.Tensor.flatten


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("w_qb", FLOAT, TypeError, "torch.int8 or .*, got torch.float32"),
        ("w_qb", torch.Tensor.t, ValueError, r"of shape \[rank, 256\], got \[256, 128\]"),
        ("w_qb_scale", FLAT, ValueError, r"of shape \[256, 1\], got \[256\]"),
        ("wk", HALF, TypeError, "torch.bfloat16"),
        ("wk", trained, ValueError, "detached"),
        ("w_proj", shorter, ValueError, r"of shape \[128, n\]"),
        ("ln_gamma", HALF, TypeError, "torch.bfloat16 or torch.float32"),
        ("ln_beta", lambda x: None, TypeError, "a tensor, got NoneType"),
        ("hadamard_q", narrower, ValueError, r"of shape \[128, 128\]"),
        ("hadamard_k", lambda x: x.to("meta"), ValueError, "on .* got meta"),
    ],
)
def test_bad_weights(name, spoil, error, message, backend, device):
    w = make_inputs(Case(), device)["w"]
    with pytest.raises(error, match=f"IndexerWeights.pack: {name} must be {message}"):
        pack(w._replace(**{name: spoil(getattr(w, name))}), backend)


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("x", lambda x: x[0, 0], ValueError, r"of shape \[T, 128\], got \[\]"),
        ("x", narrower, ValueError, r"of shape \[T, 128\], got \[5, 127\]"),
        ("x", HALF, TypeError, "torch.bfloat16, got torch.float16"),
        ("q_norm", shorter, ValueError, r"of shape \[5, 128\]"),
        ("q_norm", torch.Tensor.byte, TypeError, "torch.int8"),
        ("q_norm_scale", FLAT, ValueError, r"of shape \[5, 1\]"),
        ("cos", FLOAT, TypeError, "torch.bfloat16"),
        ("cos", narrower, ValueError, "even and at most the head size, 128, got 63"),
        ("cos", lambda x: x.repeat(1, 3), ValueError, "even and at most .* got 192"),
        ("sin", narrower, ValueError, r"of shape \[5, 64\]"),
        ("slots", FLOAT, TypeError, "torch.int32 or torch.int64"),
        ("slots", shorter, ValueError, r"of shape \[5\]"),
        ("k_cache", narrower, ValueError, r"of shape \[blocks, page, 1, 128\]"),
        ("k_scale_cache", FLOAT, TypeError, "torch.float16"),
        ("k_scale_cache", shorter, ValueError, r"of shape \[2, 16, 1, 1\]"),
    ],
)
def test_bad_prolog_arguments(name, spoil, error, message, backend, inputs):
    inputs[name] = spoil(inputs[name])
    pattern = f"indexer_prolog: (the width of )?{name} must be {message}"
    harness.assert_refused(prolog_step(backend), inputs, error, pattern)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda out: out[0], TypeError, "out must be a tuple of three tensors.* got Tensor"),
        (lambda out: out[:2], ValueError, "out must be .* got 2 items"),
        (lambda out: out[::-1], TypeError, r"out\[0\] must be torch.int8"),
        (lambda out: (*out[:2], out[1]), ValueError, r"out\[2\] must be of shape \[5, 2\]"),
        (lambda out: (out[0], None, out[2]), TypeError, r"out\[1\] must be a tensor"),
    ],
)
def test_bad_outputs(spoil, error, message, backend, inputs, device):
    inputs["out"] = spoil(prolog_step("torch")(**make_inputs(Case(), device, seed=1)))
    harness.assert_refused(prolog_step(backend), inputs, error, message)


def test_the_int8_format_refuses_the_options_of_fp8(backend, inputs):
    step, positions = prolog_step(backend), {"positions": inputs["slots"]}
    harness.assert_refused(step, inputs | positions, TypeError, "positions must be None in the")
    harness.assert_refused(step, inputs | {"power_of_two": True}, ValueError, "False in the int8")


def test_weights_must_be_packed(inputs):
    harness.assert_refused(tilewright.indexer_prolog, inputs, TypeError, "w must be an IndexerW")


def test_parameters_are_packed_without_grad_mode(backend, inputs):
    with torch.no_grad():
        w = pack(with_weights(inputs, wk=trained(inputs["w"].wk))["w"], backend)
    tilewright.indexer_prolog(**inputs | {"w": w}, backend=backend)


@on_topk_backends
@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("q", lambda x: None, TypeError, "a tensor, got NoneType"),
        ("q", FLAT, ValueError, r"of shape \[T, n, d\]"),
        ("q", HALF, TypeError, "torch.int8"),
        ("q_scale", lambda x: x[..., 0], ValueError, r"of shape \[10, 4, 1\], got \[10, 4\]"),
        ("head_weights", FLOAT, TypeError, "torch.float16"),
        ("k_cache", narrower, ValueError, r"of shape \[blocks, page, 1, 128\]"),
        ("k_scale_cache", shorter, ValueError, r"of shape \[15, 16, 1, 1\]"),
        ("block_table", FLAT, ValueError, r"of shape \[sequences, pages\]"),
        ("seq_lens", shorter, ValueError, r"of shape \[3\], got \[2\]"),
        ("seq_lens", torch.Tensor.tolist, TypeError, "a tensor, got list"),
        ("cu_seqlens_q", shorter, ValueError, r"of shape \[4\], got \[3\]"),
        ("top_k", lambda x: -1, ValueError, "at least 0, got -1"),
        ("top_k", lambda x: 16.0, TypeError, "an int, got 16.0"),
        ("out", torch.Tensor.long, TypeError, "torch.int32"),
        ("out", narrower, ValueError, r"of shape \[10, 16\]"),
        ("out", lambda x: x[:1].expand_as(x), ValueError, "a view whose elements do not share"),
    ],
)
def test_bad_topk_arguments(name, spoil, error, message, backend, device):
    inputs = make_search(Search(), device)
    with_out = inputs | {"out": torch.zeros(10, 16, dtype=torch.int32, device=device)}
    for given in [with_out] if name == "out" else [with_out, inputs]:
        spoilt = given | {name: spoil(given[name])}
        pattern = f"indexer_topk: {name} must be {message}"
        harness.assert_refused(topk_step(backend), spoilt, error, pattern)


def test_positions_must_fit_the_result(device):
    inputs = make_search(Search(), device)
    inputs["block_table"] = inputs["block_table"][:, :1].expand(-1, 1 << 27)
    with pytest.raises(ValueError, match="block_table must be at most 2147483647, got 2147483648"):
        tilewright.indexer_topk(**inputs)


@pytest.mark.parametrize(
    ("slots", "message"),
    [([0, 32, 1], r"in \[0, 32\), got 32"), ([0, -2, 1], "got -2"), ([4, -1, 4], "4 more than")],
)
def test_checked_slots(slots, message, backend, device):
    inputs = make_inputs(Case(3), device)
    with harness.check_indices():
        prolog_step(backend)(**inputs | {"slots": torch.tensor([-1, -1, 31], device=device)})
        inputs["slots"][:] = torch.tensor(slots)
        harness.assert_refused(prolog_step(backend), inputs, ValueError, f"slots .*{message}")


@on_topk_backends
@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("block_table", (0, 4), 15, r"-1 or in \[0, 15\), got 15"),
        ("seq_lens", 0, 81, r"-1 or in \[0, 81\), got 81"),
        ("seq_lens", 0, 2, r"at least each sequence's query rows, got \[2, 5, 41\]"),
        ("cu_seqlens_q", 1, 5, r"in rising order within \[0, 10\], got \[0, 5, 4, 10\]"),
        ("cu_seqlens_q", 3, 11, "in rising order"),
    ],
)
def test_checked_paging(name, place, value, message, backend, device):
    inputs = make_search(Search(), device)
    inputs["block_table"][1, 1:] = 999  # past the sequence's end, so never read
    with harness.check_indices():
        topk_step(backend)(**inputs)
        inputs[name][place] = value
        harness.assert_refused(topk_step(backend), inputs, ValueError, f"{name} must be {message}")


def test_packing_for_a_back_end_that_does_not_exist(device):
    with pytest.raises(ValueError, match="backend must be None or one of"):
        pack(make_inputs(Case(), device)["w"], "fast")


def test_a_back_end_may_pack_its_own_layout_or_decline(device, monkeypatch):
    def pack_two_heads(plain):
        if plain.w_proj.shape[1] != 2:
            raise Declined("it needs two heads")
        return [plain.wk.T]

    monkeypatch.setitem(weights._PACKERS, "ascend", pack_two_heads)
    two, three = (make_inputs(Case(heads=heads), device)["w"] for heads in (2, 3))
    assert pack(two, "ascend").layout == "ascend"
    harness.assert_same_bits(pack(two, "ascend").packed, [two.wk.T])
    assert pack(two, None).layout != "ascend"  # off an NPU
    assert "heads=3, head_dim=128, layout='torch'" in repr(pack(three, "torch"))
    with pytest.raises(ValueError, match=r"the ascend back end cannot .* it needs two heads"):
        pack(three, "ascend")
