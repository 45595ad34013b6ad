"""What QK-norm + RoPE reads and writes: padding, empty input, views and large counts."""

from dataclasses import replace

import pytest
import torch

from kernels.qknorm_rope.cases import PATHS, make_inputs
from tests import harness
from tests.qknorm_rope.support import BF16, ROTATE, STORE, WRITTEN, at_scale, check, check_guarded

# Padding and empty input


@pytest.mark.parametrize("name", ["positions", "slots"])
@pytest.mark.parametrize("path", ["store_bf16", "store_d70"])
def test_an_index_out_of_range_is_padding(step, device, path, name):
    inputs = make_inputs(replace(PATHS[path], tokens=9, block_size=8), device)
    limit = 256 if name == "positions" else 24
    extremes = torch.iinfo(inputs[name].dtype)
    wraps_to_1 = 2**32 + 1 if extremes.bits == 64 else -1
    indices = [limit - 1, -1, 0, -2, limit, extremes.max, extremes.min, wraps_to_1, 2]
    inputs[name][:] = torch.tensor(indices, device=device)
    check_guarded(step, inputs)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("section", [(22, 21, 21), (40, 24, 0), (0, 0, 64)], ids=str)
def test_padding_in_one_row_skips_a_token_if_that_row_is_used(step, device, section, interleaved):
    case = replace(STORE, tokens=3, mrope_section=section, mrope_interleaved=interleaved)
    inputs = make_inputs(case, device)
    inputs["positions"].diagonal().fill_(-1)
    check_guarded(step, inputs)


@pytest.mark.parametrize(
    "sizes",
    [{name: 0} for name in ("tokens", "q_heads", "k_heads", "head_dim", "rope_dim")]
    + [{"q_heads": 0, "k_heads": 0}],
    ids=lambda sizes: "+".join(sizes),
)
@pytest.mark.parametrize("case", [ROTATE, STORE], ids=["rotate", "store"])
def test_a_size_of_0(step, device, case, sizes):
    check_guarded(step, make_inputs(replace(case, **{"tokens": 2} | sizes), device))


@pytest.mark.parametrize(
    ("names", "axis"),
    [(["cos_sin_cache"], 0), (["k_cache", "v_cache"], 0), (["k_cache", "v_cache"], 1)],
    ids=["positions", "blocks", "block_size"],
)
def test_every_index_into_nothing_is_padding(step, device, names, axis):
    inputs = make_inputs(replace(STORE, tokens=2), device)
    inputs["positions"][0] = 0
    inputs["slots"][:] = torch.arange(2, device=device)
    check_guarded(step, inputs | {name: inputs[name].narrow(axis, 0, 0) for name in names})


# Views and large offsets


@pytest.mark.parametrize("name", [*WRITTEN, "v", "cos_sin_cache"])
def test_one_stride_that_breaks_the_alignment(step, device, name):
    inputs = make_inputs(replace(STORE, tokens=2), device)
    inputs["positions"] |= 1
    inputs["slots"][:] = torch.tensor([17, 1], device=device)
    x = inputs[name]
    for axis in range(x.dim() - 1):
        strides = [stride << (x.dim() - 1 - i) for i, stride in enumerate(x.contiguous().stride())]
        strides[axis] += 8 // x.itemsize
        check(step, inputs | {name: x.new_empty_strided(x.shape, strides).copy_(x)})


def test_the_views_that_engines_pass(step, device):
    """q, k and v are one tensor, and so are both caches, with heads outside a block's tokens."""
    inputs = make_inputs(replace(STORE, mrope_section=(16, 24, 24)), device)
    caches = torch.randn(2, 2, 2, 16, 128, device=device).to(BF16).transpose(2, 3)
    views = {
        "k_cache": caches[:, 0],
        "v_cache": caches[:, 1],
        "positions": inputs["positions"][0].expand(3, -1),
        "k_weight": inputs["q_weight"],
    }
    check(step, inputs | views)


def test_inputs_that_are_only_read_may_be_broadcast(step, device):
    inputs = make_inputs(STORE, device)
    names = ("v", "q_weight", "cos_sin_cache", "positions")
    check(step, inputs | {name: inputs[name][:1].expand_as(inputs[name]) for name in names})


@at_scale
def test_2049_rows_at_a_stride_of_2_to_the_20(step, device, much_memory):
    inputs = make_inputs(replace(STORE, tokens=2049), device)
    qkv = harness.far_apart(torch.cat([inputs[name] for name in "qkv"], dim=1))
    check(step, inputs | dict(zip("qkv", qkv.split([4, 2, 2], dim=1), strict=True)))


@at_scale
@pytest.mark.parametrize("counts", [(66_000, 1, 1), (1, 66_000, 1), (1, 1, 66_000)], ids=str)
def test_counts_past_65535(step, device, counts):
    sizes = dict(zip(("tokens", "q_heads", "k_heads"), counts, strict=True))
    for path in ("store_bf16_as_fp16", "store_d6_fp8"):
        check(step, make_inputs(replace(PATHS[path], **sizes, block_size=1), device))
