"""What the LoRA suites share: one set of inputs that serves every op, and the oracle's verdict."""

import torch
from hypothesis import strategies as st

import tilewright
from kernels.lora import cases, reference
from tests import harness
from tests.harness.buffers import map_tensors
from tilewright.ops.lora import api
from tilewright.ops.lora.cuda import config

# "overwrite" is lora_expand with accumulate=False.
OPS = ("shrink", "expand", "overwrite", "apply")
NAN = float("nan")
_MAX_JUDGED_AT_ONCE = 1 << 24  # elements of y: the oracle holds several fp64 copies

# K, columns, rank and slices.
shapes = st.tuples(
    st.sampled_from([None, 8, 1024, 4096, 28672]),
    st.sampled_from([8, 1280, 28672]),
    st.sampled_from([8, 16, 32, 64, 256]),
    st.integers(1, 4),
)


def make_inputs(case, device, *, ids=None, hidden_dtype=torch.float32, offset=0, **options):
    """Random inputs. With an `offset`, y has as many spare columns on its right."""
    inputs = cases.random_operands(case, device)
    if offset:
        inputs["y"] = inputs["y"].new_empty(case.tokens, sum(case.widths) + 2 * offset).normal_()
    shape = (len(case.widths), case.tokens, case.rank)
    inputs["hidden"] = torch.randn(shape, dtype=hidden_dtype, device=device)
    inputs["ids"] = cases.random_ids(case, device) if ids is None else indices(ids, device)
    return {**inputs, "offset": offset, "scale": 0.75, "ranks": None, **options}


def mixed_inputs(case, device, **options):
    """Inputs that use every option: shuffled ids with padding, and a scale and ranks per adapter.

    Ranks are full, one short, about half and 1, by turns over adapters and slices.
    """
    slots, slices = torch.arange(case.adapters), torch.arange(len(case.widths))
    choices = torch.tensor([case.rank, case.rank - 1, case.rank // 2 + 1, 1])
    defaults = {
        "ids": (torch.randperm(case.tokens) + 1) % (case.adapters + 1) - 1,
        "scale": ((1 + slots / case.adapters) * (-1) ** slots).to(device),
        "ranks": indices(choices[(slots + slices[:, None]) % 4], device),
        "offset": 8,
    }
    return make_inputs(case, device, **{**defaults, **options})


def indices(values, device):
    """A tensor keeps its dtype only if int32 cannot hold its values."""
    values = torch.as_tensor(values, dtype=torch.int64)
    return (values.int() if values.int().eq(values).all() else values).to(device)


def poisoned(inputs):
    """The same inputs, with NaN in all that no token may read."""
    ids, slots = inputs["ids"], len(inputs["a"][0])
    x = inputs["x"].masked_fill(((ids < 0) | (ids >= slots))[:, None], NAN)
    return {**poisoned_adapters(inputs), "x": x}


def poisoned_adapters(inputs):
    """The same inputs, with NaN past true ranks and in the adapters that no token takes."""
    ids, slots = inputs["ids"], torch.arange(len(inputs["a"][0]), device=inputs["x"].device)
    used = torch.isin(slots, ids)
    unread = _past_ranks(inputs) | ~used[:, None]
    scale = inputs["scale"]
    return {
        **inputs,
        "a": [a.masked_fill(m[:, :, None], NAN) for a, m in zip(inputs["a"], unread, strict=True)],
        "b": [b.masked_fill(m[:, None, :], NAN) for b, m in zip(inputs["b"], unread, strict=True)],
        "scale": scale.masked_fill(~used, NAN) if isinstance(scale, torch.Tensor) else scale,
    }


def as_given(inputs):
    """The oracle takes the slices of `a` apart. The ops get them in one tensor, if `packed`."""
    if not inputs.get("packed"):
        return inputs
    return {**inputs, "a": cases.packed(inputs["a"], inputs["ranks"])}


def some_tokens(inputs, rows):
    picked = {name: inputs[name][rows] for name in ("x", "y", "ids")}
    return {**inputs, **picked, "hidden": inputs["hidden"][:, rows].contiguous()}


def make_plan(inputs, spare_tokens=3):
    tokens, device = len(inputs["ids"]), inputs["ids"].device
    return tilewright.LoraPlan(len(inputs["b"][0]), tokens + spare_tokens, device)


def update(plan, ids):
    """The interpreter is slow, and the plan's own suite shows that both sorts write one table."""
    plan.update(ids, backend=None if harness.ON_GPU else "torch")


def call(op, backend, plan, *, x, a, b, y, hidden, scale, offset, ranks, ids=None, packed=False):
    options = {"ranks": ranks, "backend": backend}
    if op == "shrink":
        tilewright.lora_shrink(x, a, hidden, plan, scale, packed=packed, **options)
    elif op == "apply":
        tilewright.lora_apply(x, a, b, y, plan, scale, offset, packed=packed, **options)
    else:
        tilewright.lora_expand(hidden, b, y, plan, offset, op == "expand", **options)


def make_step(op, backend, inputs):
    """A step for the harness: it updates a plan of its own, and calls the op."""
    plan = make_plan(inputs)

    def step(**inputs):
        update(plan, inputs["ids"])
        call(op, backend, plan, **inputs)

    return step


def run_on_triton(plan, inputs):
    """For the suites that compile: the update, and then every op."""
    plan.update(inputs["ids"], backend="triton")
    for op in OPS:
        call(op, "triton", plan, **inputs)


def forget_signatures(monkeypatch):
    """Every call is prepared afresh, and the test's own launches do not outlive it."""
    for op in (api.SHRINK, api.EXPAND, api.APPLY):
        monkeypatch.setattr(op, "_launches", {})


def treat_every_batch_as_prefill(monkeypatch):
    """Sends small batches to the CUDA kernels of large ones."""
    monkeypatch.setattr(config, "density_predicate", lambda *_: config.ALWAYS_DENSE)
    forget_signatures(monkeypatch)


def output_name(op):
    return "hidden" if op == "shrink" else "y"


def result(op, backend, inputs):
    """What the op leaves in a copy of its output."""
    return harness.outcome(make_step(op, backend, inputs), inputs)[output_name(op)]


def _copy_if_written(name, tensor, written):
    return tensor.clone() if written else tensor


def assert_right(inputs, *backends, ops=OPS, place=_copy_if_written):
    """Each op, on each back end, is within its error bound of the oracle.

    A shrink starts from a `hidden` full of NaN. An expand gets the oracle's, with NaN wherever it
    must not look. `place(name, tensor, written)` makes the copy of each tensor that an op gets.
    """
    operands = [inputs[name] for name in ("x", "a", "ids", "scale", "ranks")]
    exact, error = reference.shrink(*operands), cases.shrink_error(*operands)
    dtype, outputs = inputs["hidden"].dtype, {}
    expandable = exact.masked_fill(_unread_hidden(inputs), NAN).to(dtype)
    for backend in backends:
        for op in ops:
            hidden = torch.full_like(expandable, NAN) if op == "shrink" else expandable
            own = map_tensors(place, {**as_given(inputs), "hidden": hidden}, [output_name(op)])
            make_step(op, backend, own)(**own)
            outputs[op, backend] = own[output_name(op)]

    _judge(outputs, ["shrink"], ..., exact, cases.rounding_error(exact, error, dtype))
    step = max(_MAX_JUDGED_AT_ONCE // max(inputs["y"].shape[1], 1), 1)
    for accumulate, judged in ((True, {"expand", "apply"}), (False, {"overwrite"})):
        for start in range(0, len(inputs["y"]) if judged & set(ops) else 0, step):
            rows = slice(start, start + step)
            _judge(outputs, judged, rows, *_expected_y(inputs, exact, error, rows, accumulate))


def _expected_y(inputs, hidden, hidden_error, rows, accumulate):
    """Some rows of y, and a bound on their error."""
    operands = (inputs["b"], inputs["y"][rows], inputs["ids"][rows], inputs["offset"])
    exact = reference.expand(hidden[:, rows], *operands, accumulate, inputs["ranks"])
    hidden, hidden_error = hidden[:, rows], hidden_error[:, rows]
    hidden_error = cases.rounding_error(
        hidden, hidden_error, inputs["y"].dtype, range_of=inputs["hidden"].dtype
    )
    error = cases.expand_error(hidden, hidden_error, *operands, inputs["ranks"])
    return exact, cases.rounding_error(exact, error, inputs["y"].dtype)


def _judge(outputs, ops, rows, expected, bound):
    for (op, backend), output in outputs.items():
        if op in ops:
            try:
                harness.assert_within(output[rows], expected, bound)
            except AssertionError as failure:
                raise AssertionError(f"{op} on {backend}, rows {rows}: {failure}") from None


def _past_ranks(inputs):
    """[S, L, R]: whether a rank is past the true one."""
    slots, rank = len(inputs["a"][0]), inputs["a"][0].shape[-2]
    shape, device = (len(inputs["a"]), slots, rank), inputs["x"].device
    if inputs["ranks"] is None:
        return torch.zeros(shape, dtype=torch.bool, device=device)
    return (torch.arange(rank, device=device) >= inputs["ranks"][..., None]).expand(shape)


def _unread_hidden(inputs):
    """[S, T, R]: what an expand must ignore."""
    past, ids = _past_ranks(inputs), inputs["ids"]
    slices, slots, rank = past.shape
    with_base = torch.cat([past, past.new_ones(slices, 1, rank)], dim=1)
    return with_base[:, torch.where((ids >= 0) & (ids < slots), ids, slots)]
