"""The rules that hold for every op, as a suite that each op inherits.

An op's `contract_test.py` subclasses `Contract`, under a name that starts with `Test`. It sets
`op`, `written`, `sample`, `long_sample` and `far_axes`, and defines:

    make_inputs(case, device, seed)   the op's keyword arguments; a case is whatever this takes
    some_tokens(inputs, tokens)       the same call on a slice of its tokens, from the first
    check(backend, inputs)            runs the op on `inputs` as they lie, against the oracle
"""

# ruff: noqa: RUF012
from functools import partial

import pytest
import torch
from torch.utils import _pytree as pytree

import tilewright
from tests import harness
from tests.harness import overlap
from tests.harness.buffers import map_tensors
from tests.harness.compilation import recorded_calls
from tests.harness.execution import copied

LONG = 300  # tokens in a `long_sample`
_MAX_BYTES_REPEATED_OFTEN = 8 << 20

# The test's `case` is the sample, and then each of the cases in the attribute that this names.
also_on = pytest.mark.also_on


class Contract:
    op = None  # its name in `tilewright` and in `torch.ops.tilewright`
    backends = ("cuda", "triton", "torch")
    written = ()  # the inputs that it writes
    indices = ()  # those in which -1 is padding
    ignored = ()  # those that the step does not hand to the op

    sample = None  # a case of at least 3 tokens, small enough for Triton's interpreter
    long_sample = None
    on_gpu = as_views = in_modes = opchecked = compiled = {}  # further cases, by name

    far_axes = ()  # (input, axis): each in turn spans 2^31 elements
    lone_views = ()  # the inputs that are each made the only view; by default the written ones
    lone_layouts = ("offset",)
    column_major = ()  # inputs that are laid out by columns, as a linear layer's weight is
    aligned_on_cuda = ()  # inputs that the `cuda` back end takes only with aligned rows
    marks_of_views = ()

    def make_step(self, backend, inputs):
        """Override it to make a plan or pack weights, once for these inputs and any like them."""
        return partial(getattr(tilewright, self.op), backend=backend)

    def destinations(self, inputs):
        """For `check`: stale tensors in place of those that the op would allocate."""
        return {}

    def far_inputs(self, name, device):
        """Their indices must reach the last row of `name`."""
        return self.make_inputs(self.sample, device, 0)

    def pytest_generate_tests(self, metafunc):
        wanted, cases = set(metafunc.fixturenames), {"sample": self.sample}
        group = metafunc.definition.get_closest_marker("also_on")
        if group and (harness.ON_GPU or group.args[0] != "on_gpu"):
            cases |= getattr(self, group.args[0])
        if "case" in wanted:
            marks = self.marks_of_views if wanted & {"layout", "lone"} else ()
            named = [pytest.param(case, id=name, marks=marks) for name, case in cases.items()]
            metafunc.parametrize("case", named)
        if "lone" in wanted:
            metafunc.parametrize("lone", self.lone_views or self.written)
        if "far" in wanted:
            metafunc.parametrize(("far", "axis"), self.far_axes)

    @pytest.fixture
    def inputs(self, case, device):
        return self.make_inputs(case, device, 0)

    @pytest.fixture
    def step(self, backend, inputs):
        return self.make_step(backend, inputs)

    # However it is run

    @also_on("on_gpu")
    def test_repeats_give_the_same_bits(self, step, inputs):
        def again(**own):
            return step(**inputs | own)

        written, times = {name: inputs[name] for name in self.written if name in inputs}, 3
        if harness.ON_GPU:
            size = sum(x.nbytes for x in _tensors(harness.outcome(again, written)))
            times = 200 if size <= _MAX_BYTES_REPEATED_OFTEN else 41
        harness.assert_repeatable(again, written, times)

    @pytest.mark.gpu
    @harness.kernels_only
    @also_on("on_gpu")
    def test_a_graph_captured_on_padding_replays_on_new_contents(self, step, inputs, case, device):
        for name in self.indices:
            inputs[name].fill_(-1)
        later = [self.make_inputs(case, device, seed) for seed in (1, 2)]
        harness.assert_graph_replays(step, inputs, *later)

    @pytest.mark.gpu
    @harness.kernels_only
    @also_on("on_gpu")
    def test_work_goes_to_the_current_stream_of_any_thread_with_no_sync(self, step, inputs):
        harness.assert_follows_stream(step, inputs)
        harness.assert_runs_in_a_new_thread(step, inputs)
        harness.assert_never_syncs(step, inputs)

    @pytest.mark.gpu
    @harness.kernels_only
    def test_nothing_compiles_after_warmup(self, backend, device):
        inputs = self.make_inputs(self.long_sample, device, 0)
        step = self.make_step(backend, inputs)
        harness.assert_warms_up(lambda count: step(**self.some_tokens(inputs, slice(count))), LONG)

    @also_on("in_modes")
    def test_grad_modes_and_autocast_change_nothing(self, step, inputs, device):
        expected = harness.outcome(step, inputs)
        parameters = {
            name: pytree.tree_map(torch.nn.Parameter, copied(x))
            for name, x in inputs.items()
            if name not in (*self.written, *self.ignored) and _holds_floats(x)
        }
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                got = harness.outcome(lambda **own: step(**own | parameters), inputs)
            harness.assert_same_bits(got, expected)
        with torch.autocast(device.type):
            got = harness.outcome(step, inputs)
        harness.assert_same_bits(got, expected)

    @also_on("opchecked")
    def test_opcheck(self, step, inputs):
        harness.assert_opcheck(step, inputs, only=self.op)

    @also_on("compiled")
    def test_it_compiles_whole_for_any_token_count(self, step, inputs):
        """The first count is traced as a constant, and the second as a symbol."""
        batches = [self.some_tokens(inputs, slice(count)) for count in (2, 3)]
        harness.assert_compiles_whole(lambda **own: step(**own), *batches)

    # Wherever its tensors lie

    def check_placed(self, backend, inputs, place):
        """`check`, on the copy of each tensor that `place(name, tensor, written)` makes."""
        placed = map_tensors(place, inputs | self.destinations(inputs), self.written)
        self.check(backend, placed)
        read = [name for name in inputs if name not in self.written]
        harness.assert_same_bits({n: placed[n] for n in read}, {n: inputs[n] for n in read})

    def check_among_guards(self, backend, inputs, common="compact", **layouts):
        guards = harness.Guards()
        if backend == "cuda":
            layouts |= dict.fromkeys(self.aligned_on_cuda, "fused")

        def place(name, x, written):
            put = partial(guards.place, layout=layouts.get(name, common), written=written)
            return put(x.mT).mT if name in self.column_major else put(x)

        self.check_placed(backend, inputs, place)
        guards.assert_intact()

    @pytest.mark.parametrize("layout", harness.LAYOUTS)
    @also_on("as_views")
    def test_every_tensor_as_a_view(self, backend, inputs, layout):
        self.check_among_guards(backend, inputs, layout)

    def test_one_view_among_compact_tensors(self, backend, inputs, lone):
        """It alone must take the call off the fast path, just after that path served its shapes."""
        for layout in ("compact", *self.lone_layouts, "compact"):
            self.check_among_guards(backend, inputs, **{lone: layout})

    @pytest.mark.usefixtures("much_memory")
    def test_offsets_past_32_bits(self, backend, device, far, axis):
        def place(name, x, written):
            return harness.far_apart(x, axis) if name == far else x.clone()

        self.check_placed(backend, self.far_inputs(far, device), place)

    # What it refuses

    def test_a_written_tensor_over_any_other_is_refused(self, backend, step, inputs):
        ((op, call, forced),) = recorded_calls(step, inputs, only=self.op)
        assert forced == backend
        overlap.assert_refused(op, call, backend, serve=harness.ON_GPU or backend == "torch")

    def test_each_argument_is_checked_before_any_write(self, step, inputs, device):
        """After a good call, so that a remembered signature cannot hide the fault."""

        def spoilt(name, spoil, **own):
            step(**own | {name: pytree.tree_map(spoil, own[name])})

        harness.outcome(step, inputs)
        for name in (name for name in inputs if name not in self.ignored):
            for spoil, error, message in _faults(name, inputs[name], name in self.written, device):
                pattern = f"^{self.op}: ({message})"
                harness.assert_refused(partial(spoilt, name, spoil), inputs, error, pattern)

    def test_a_back_end_that_cannot_serve_says_why(self):
        inputs = self.make_inputs(self.sample, torch.device("cpu"), 0)
        ((op, call, _),) = recorded_calls(self.make_step("torch", inputs), inputs, only=self.op)
        reasons = {"cuda": "the cuda back end cannot", "best": "backend must be None or .*'best'"}
        if "ascend" not in self.backends:
            reasons["ascend"] = f"the ascend back end cannot serve this call: {self.op} has only"
        for backend, reason in reasons.items():
            step = partial(op, backend=backend)
            harness.assert_refused(step, {"call": call}, ValueError, f"^{self.op}: {reason}")


def _faults(name, value, written, device):
    """What any argument of its kind can have wrong: a change, the error, and its message."""
    must, other = rf"{name}\S* must be", "cpu" if harness.ON_GPU else "meta"
    if isinstance(value, bool):
        yield int, TypeError, f"{must} a bool, got [01]"
    if isinstance(value, float):
        yield str, TypeError, f"{must} a float, got '{value}'"
    if _tensors(value):
        yield lambda x: [1], TypeError, f"{must} a (tensor|float), got"
        # The first tensor sets the device, and so the second is blamed for it.
        blamed = rf"{must} on {device}, like \w+, got {other}|\S+ must be on {other}, like {name},"
        yield lambda x: x.to(other), ValueError, blamed
    if _holds_floats(value):
        yield torch.nn.Parameter, ValueError, f"{must} detached .* requires grad"
    if written:
        yield lambda x: x[:1].expand_as(x), ValueError, f"{must} a view whose elements do not share"


def _tensors(values):
    return [x for x in pytree.tree_leaves(values) if torch.is_tensor(x)]


def _holds_floats(value):
    return any(x.is_floating_point() for x in _tensors(value))
