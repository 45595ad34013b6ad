"""The native signature reader tells apart all the calls that the Python signature does.

Calls with one signature share a launch and are validated once, so a missed difference is a wrong
result. The reader may always give up, and leave the call to Python.
"""

import itertools
import math
import re
import weakref
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode

import tilewright
from tests import harness
from tilewright._runtime import native
from tilewright._runtime.signature import MAX_FINITE, MIN_NORMAL, signature_of
from tilewright.ops.gemm import api

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # of experimental kinds of tensor

_EDGES = (0.0, MIN_NORMAL, 1.0, MAX_FINITE, math.inf)
_FLOATS = [math.nextafter(edge, way) for edge in _EDGES for way in (0, edge, math.inf)]


@pytest.fixture(scope="module")
def read():
    reader = native.signature_reader("qknorm_rope")  # every extension holds the same one
    assert reader is not native.read_no_signature
    return reader


def views():
    """Sizes and strides on both sides of a byte of the key, and of 32 bits."""
    memory = torch.zeros(1 << 16, dtype=torch.uint8)
    yield from (memory[offset:][:8] for offset in range(17))
    for rank in range(3):
        for shape in itertools.product((0, 1, 2, 127, 128), repeat=rank):
            for strides in itertools.product((0, 1, 2, 128, 129), repeat=rank):
                yield memory.as_strided(shape, strides)
    for large in (1 << 31, 1 << 32, (1 << 32) + 1, 1 << 40):
        yield memory.as_strided([1], [large])
        yield memory.as_strided([large], [0])


def complex_parts():
    z = torch.zeros(2, 3, dtype=torch.complex64)
    parts = [z.imag, z.conj().imag, z[0, 0].imag, z[0, 0].conj().imag]
    return parts + [part[..., None] for part in parts]


def dtypes():
    """All but the integers of 1 to 7 bits, which torch describes to DLPack as bytes."""
    known = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    real = [dtype for dtype in known if not re.fullmatch(r"torch\.u?int[1-7]", str(dtype))]
    return [torch.empty(4, dtype=dtype) for dtype in real]


def devices():
    return [torch.empty(4, device=device) for device in ("cpu", "meta")]


def scalars():
    edges = [0, 1, 2, 4, 127, 128, 1 << 32, (1 << 63) - 1, 1 << 63, 1 << 64, (1 << 64) - 1]
    numbers = [sign * size for sign in (1, -1) for size in (*_FLOATS, *edges)]
    return [None, False, True, "", "a", "b", "ab", "é", np.int64(1), *numbers]


def neighbours():
    """Three tensors in one buffer: apart, touching, overlapping and interleaved."""
    memory = torch.zeros(256, dtype=torch.int16)
    for strides in ([1], [4]):
        for starts in itertools.product(range(0, 96, 8), repeat=3):
            yield [memory.as_strided([16], strides, start) for start in starts]


def sequences():
    x = torch.zeros(1)
    return [[], [[]], [[], []], [[[]]], [0], [0, 0], [[0], 0], [[0, 0]], [None], [x], [x, x], x]


@pytest.mark.parametrize("grad_enabled", [False, True])
@pytest.mark.parametrize(
    "values", [views, neighbours, complex_parts, dtypes, devices, scalars, sequences]
)
def test_equal_keys_mean_equal_signatures(values, grad_enabled, read):
    signatures = {}
    for value in values():
        if (key := read((value,), grad_enabled)) is not None:
            signature = signature_of([value])
            assert signatures.setdefault(key, signature) == signature
    assert signatures


def test_a_lazy_negation_is_part_of_the_signature():
    parts = complex_parts()
    assert len({signature_of([part]) for part in parts}) == len(parts)


def test_arguments_do_not_run_into_each_other(read):
    values = [None, False, 0, 1, 5, 128, 1.0, "", "\0", [], [0], [[]]]
    values += [torch.zeros(()), torch.zeros(1)]
    calls = [call for size in range(4) for call in itertools.product(values, repeat=size)]
    assert len({read(call, False) for call in calls} - {None}) == len(calls)


def test_addresses_contents_and_floats_keep_the_key(read):
    first = (torch.zeros(2, 8), [torch.zeros(3)], 1.0)
    second = (torch.ones(4, 8)[2:], (torch.nn.Parameter(torch.ones(3)),), 2.0)
    assert read(first, False) == read(second, False) is not None


def test_the_slices_of_every_fused_tensor_have_one_key(read):
    first, second = (torch.zeros(4, 48).split(16, dim=1) for _ in range(2))
    assert read(first, False) == read(second, False)
    assert read(first, False) != read((first[0], first[0], first[2]), False)


def test_a_tensor_is_read_afresh(read):
    x = torch.zeros(2, 3)
    before = read((x,), False)
    assert read((x.t_(),), False) not in (before, None)


def test_a_tensor_that_needs_gradients_is_left_to_python(read):
    x = torch.zeros(4)
    assert read((x, [x]), True) is not None
    for needy in (x.clone().requires_grad_(), torch.nn.Parameter(x)):
        assert read((needy, [x]), True) is None
        assert read((x, [needy]), True) is None


class Subclass(torch.Tensor):
    pass


class Weight(torch.nn.Parameter):
    pass


class WrappedWeight(Weight):
    __torch_dispatch__ = classmethod(lambda *_: NotImplemented)


def test_a_subclass_of_parameter_is_read_unless_it_runs_its_own_ops(read):
    x = torch.zeros(2, 2)
    assert read((Weight(x, False),), False) == read((x,), False)
    assert read((WrappedWeight(x, False),), False) is None


def test_an_unusual_argument_is_left_to_python(read):
    x, endless = torch.zeros(2, 2), []
    endless.append(endless)
    tensors = [x.as_subclass(Subclass), x.to_sparse(), torch.nested.as_nested_tensor(list(x))]
    for value in (*tensors, x.numpy(), np.float64(1), {}, "\ud800", 1 << 63, endless):
        assert read((x, value), False) is None
    assert read(x, False) is None


@pytest.fixture
def allocations(read, monkeypatch):
    """Counts how often `gemm` works out its result's layout, once it has the native reader."""
    monkeypatch.setattr(api.GEMM, "_read", read)
    monkeypatch.setattr(api.GEMM, "_launches", {})
    monkeypatch.setattr(api, "_allocate", mock.Mock(wraps=api._allocate))
    return api._allocate


@pytest.mark.parametrize("shape", [(3, 8), (2, 3, 8), (0, 8)])
def test_a_known_signature_gets_a_new_result_of_the_remembered_layout(shape, allocations):
    lefts = [torch.randint(-4, 5, shape).float() for _ in range(3)]
    b = torch.randint(-4, 5, (8, 5)).float()
    for dtype in (None, torch.bfloat16, None):
        results = [tilewright.gemm(a, b, alpha=i, out_dtype=dtype) for i, a in enumerate(lefts, 1)]
        for i, (a, got) in enumerate(zip(lefts, results, strict=True), 1):
            torch.testing.assert_close(got, (i * a @ b).to(dtype), rtol=0, atol=0)
            assert got.is_contiguous()
    assert allocations.call_count == 2


def test_a_known_signature_lets_no_bad_call_through(allocations):
    a, whole = torch.ones(4, 4), torch.ones(4, 4, dtype=torch.int8)
    for operand in (a, a, whole, whole):
        tilewright.gemm(operand, operand)
    for arguments, named in [
        ({"a": a.clone().requires_grad_()}, "grad"),
        ({"b": a[:3]}, "b"),
        ({"out_dtype": torch.int16}, "out_dtype"),
        ({"out_dtype": []}, "out_dtype"),
        ({"backend": []}, "backend"),
        ({"a": whole, "b": whole, "alpha": 0.5}, "alpha"),
    ]:
        for _ in range(2):
            with pytest.raises((TypeError, ValueError, RuntimeError), match=f"^gemm: .*{named}"):
                tilewright.gemm(**{"a": a, "b": a} | arguments)


def test_the_registered_gemm_takes_only_whole_factors_for_an_int32_result():
    a, out = torch.ones(4, 4, dtype=torch.int8), torch.zeros(4, 4, dtype=torch.int32)
    run = partial(torch.ops.tilewright.gemm, a, a, out, out, None, None, None)
    run(2.0, 1.0, 0, False, None)
    for name, factors in ("alpha", (0.5, 1.0)), ("beta", (2.0, 2.0**31)):
        with pytest.raises(ValueError, match=f"{name} must be a whole number"):
            run(*factors, 0, False, None)
    assert (out == 8).all()


def test_an_input_that_lost_its_copy_gets_one_with_no_new_validation(allocations, monkeypatch):
    for value in (1.0, 2.0):
        a = torch.full((4, 4), value)
        torch.ops.tilewright.gemm(a, a, None, a, None, None, None, 1.0, 0.0, 0, False, None)
        assert (a == 4 * value**2).all()
        monkeypatch.setattr(api.GEMM, "_validate", None)


def test_each_mode_has_its_own_launch_which_keeps_no_tensor(allocations):
    a = torch.ones(4, 4)
    out = tilewright.gemm(a, a)
    with harness.batch_invariant():
        tilewright.gemm(a, a)
    assert allocations.call_count == len(api.GEMM._launches) == 2

    allocations.reset_mock()
    references = weakref.ref(a), weakref.ref(out)
    del a, out
    assert [reference() for reference in references] == [None, None]


def test_fake_results_are_not_remembered_and_get_no_real_launch(allocations):
    a = torch.ones(4, 4)
    for _ in range(2):
        with FakeTensorMode(allow_non_fake_inputs=True):
            assert isinstance(tilewright.gemm(a, a), FakeTensor)
        assert tilewright.gemm(a, a).equal(a @ a)
    assert allocations.call_count == 3
