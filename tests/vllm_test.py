"""The parts of the vLLM integration that need no vLLM, against our oracles.

vllm_wheel_test.py runs them inside vLLM itself.
"""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from kernels.gated_delta_rule.reference import gated_delta_rule
from kernels.lora import reference
from kernels.workload import relative_error
from tests import harness
from tilewright.integrations.vllm import LoRAKernelMeta, lora_expand, lora_shrink
from tilewright.integrations.vllm._delta_rule import Prefill
from tilewright.integrations.vllm._punica import Punica
from tilewright.integrations.vllm._ranks import ranks_of, track

pytest_plugins = ["tests.engines_support"]
pytestmark = pytest.mark.usefixtures("interpreter_only_if_forced")

SLOTS, RANK, DEPTH, WIDTHS = 3, 16, 64, (48, 16, 16)
MAX_TOKENS = 4096 if harness.ON_GPU else 64
IDS = [2, -1, 0, 2, 1, 0, -1]
NAN = float("nan")


class PlatformWrapper:
    """What `Punica` asks of the class that it is mixed into. Adapter i + 1 lies in slot i."""

    def __init__(self, max_num_batched_tokens, max_batches, device, **kwargs):
        self.device, self.served = device, []

    def update_metadata(self, mapping):
        self.token_lora_indices, self.sampler_indices = (
            torch.tensor(ids, dtype=torch.int64, device=self.device) - 1
            for ids in (mapping.index_mapping, mapping.prompt_mapping)
        )

    def add_lora_logits(self, *args):
        self.served.append(args)

    add_shrink = add_lora_logits


def make_wrapper(device, backend=None):
    kind = type("Wrapper", (Punica, PlatformWrapper), {"backend": backend})
    return kind(MAX_TOKENS, 8, device, lora_config=SimpleNamespace(max_loras=SLOTS))


def assign(wrapper, tokens, samples=()):
    ids = ([slot + 1 for slot in slots] for slots in (tokens, samples))
    wrapper.update_metadata(SimpleNamespace(index_mapping=next(ids), prompt_mapping=next(ids)))


def operands(device, rows, widths=WIDTHS):
    """x, a, b and y, with the weights stacked as vLLM does."""

    def normal(*shape):
        return torch.randn(shape, device=device).half()

    a = tuple(normal(SLOTS, 1, RANK, DEPTH) / 8 for _ in widths)
    b = tuple(normal(SLOTS, 1, width, RANK) / 4 for width in widths)
    return normal(rows, DEPTH), a, b, normal(rows, sum(widths))


def padded(slots, rows, device):
    return torch.tensor([*slots, *[-1] * rows][:rows], device=device)


def assert_rows(got, expected, ids=None):
    """Every row is close, and those of the base model are exact."""
    miss = (got.double() - expected).norm(dim=-1)
    assert (miss <= 3e-3 * expected.norm(dim=-1)).all()
    assert ids is None or not miss[..., ids < 0].any()


@pytest.mark.parametrize("newer", [{}, {"specialize_active_lora": True}])
@pytest.mark.parametrize("stacked", [False, True])
def test_the_kernels_take_vllms_arguments(device, backend, stacked, newer):
    x, a, b, y = operands(device, len(IDS))
    if not stacked:
        a, b = ([weights[:, 0] for weights in stacks] for stacks in (a, b))
    ids = torch.tensor(IDS, device=device)
    meta = LoRAKernelMeta.make(max_loras=SLOTS, max_num_tokens=7, device=device, backend=backend)
    meta.prepare_tensors(ids)
    arguments = meta.meta_args(token_nums=len(IDS), **newer)

    hidden = torch.full((len(a), len(IDS), RANK), NAN, device=device)
    lora_shrink(x, a, hidden, *arguments, 0.5)
    assert_rows(hidden, reference.shrink(x, a, ids, 0.5), ids)
    y = torch.cat([y[:, :8], y], dim=1)
    for options in ({"offset_start": 8, "add_inputs": True}, {}):
        expected = reference.expand(hidden, b, y, ids, 8 if options else 0, bool(options))
        lora_expand(hidden, b, y, *arguments, **options)
        assert_rows(y, expected, ids)


def test_the_kernels_refuse_bad_input(device):
    x, a, b, y = operands(device, len(IDS))
    hidden = torch.zeros(len(a), len(IDS), RANK, device=device)
    meta = LoRAKernelMeta.make(SLOTS, 8, device)
    meta.prepare_tensors(torch.tensor(IDS, device=device))
    with pytest.raises(ValueError, match=r"lora_shrink: inputs .* token_nums = 6 rows, got \[7"):
        lora_shrink(x, a, hidden, *meta.meta_args(6), 1.0)
    with pytest.raises(TypeError, match=r"lora_expand: the metadata must be .* got Tensor"):
        lora_expand(hidden, b, y, x, 7)
    with pytest.raises(TypeError, match=r"lora_expand: b\[0\] must be torch.float32"):
        lora_expand(hidden, b, y.float(), *meta.meta_args(7))
    with pytest.raises(ValueError, match="max_tokens, 8, got 9"):
        meta.prepare_tensors(torch.zeros(9, dtype=torch.int32, device=device))
    with pytest.raises(ValueError, match=r"backend must be .* got 'fast'"):
        LoRAKernelMeta.make(SLOTS, 8, device, backend="fast")
    lora_shrink(x, a, hidden, *meta.meta_args(7), 1.0)
    assert_rows(hidden, reference.shrink(x, a, torch.tensor(IDS, device=device)))


@pytest.mark.parametrize("rows", [4, len(IDS), 24, MAX_TOKENS])
def test_a_batch_may_have_other_rows_than_were_mapped(device, backend, rows):
    """vLLM pads a batch after mapping it. A longer step before it must leave nothing behind."""
    wrapper = make_wrapper(device, backend)
    assign(wrapper, [token % SLOTS for token in range(MAX_TOKENS)])
    assign(wrapper, IDS)
    x, a, b, y = operands(device, rows + 8)
    x[len(IDS) :] = NAN
    ids = padded(IDS[:rows], rows + 8, device)
    expected = reference.apply(x, a, b, y, ids, 0.5)
    wrapper.add_lora_linear(y[:rows], x[:rows], a, b, 0.5, WIDTHS)
    assert_rows(y, expected, ids)

    hidden = torch.full((len(a), rows, RANK), NAN, device=device)
    wrapper.add_shrink(hidden, x[:rows], a, 0.5)
    assert_rows(hidden, reference.shrink(x[:rows], a, ids[:rows], 0.5), ids[:rows])


def test_each_method_of_the_wrapper(device, backend, calls):
    wrapper, samples = make_wrapper(device, backend), [1, -1, 2]
    assign(wrapper, IDS, samples)
    x, a, b, y = operands(device, len(IDS))
    ids, hidden = torch.tensor(IDS, device=device), torch.randn(3, len(IDS), RANK, device=device)

    expected = reference.expand(hidden[1:], b[1:], y, ids, offset=48)
    wrapper.add_expand(y[None], hidden[1:], b[1:], WIDTHS[1:], offset_start=48, add_input=True)
    assert_rows(y, expected, ids)

    expected = reference.expand(hidden[:1].half(), b[:1], y, ids)
    wrapper.add_lora_embedding(y, hidden[0].half(), b[0], add_input=True)
    assert_rows(y, expected, ids)

    expected = reference.expand(reference.shrink(x, a, ids, 2.0), b, y, ids, accumulate=False)
    wrapper.add_lora_linear(y, x, a, b, 2.0, WIDTHS, add_inputs=False)
    assert_rows(y, expected, ids)

    ids = torch.tensor(samples, device=device)
    expected = reference.apply(x[:3], a[:1], b[:1], y[:3], ids)
    wrapper.add_lora_logits(y[:3], x[:3], a[0], b[0], 1.0)
    assert_rows(y[:3], expected, ids)
    assert calls[-1][0] == "lora_apply"


def test_a_step_with_no_adapter_launches_nothing(device, calls):
    wrapper = make_wrapper(device)
    x, a, b, y = operands(device, 4)
    wrapper.add_lora_linear(y, x, a, b, 1.0, WIDTHS)  # as in a profiling run, before any mapping
    assign(wrapper, [0, 1, 2, 0], [0])
    assign(wrapper, [-1] * 4)
    wrapper.add_lora_linear(y, x, a, b, 1.0, WIDTHS)
    wrapper.add_lora_logits(y, x, a[0], b[0], 1.0)
    assert {name for name, _ in calls} == {"lora_plan_update"}


def test_logits_of_another_dtype_go_to_the_platform(device, caplog):
    wrapper = make_wrapper(device)
    assign(wrapper, IDS, IDS)
    x, (a,), (b,), y = operands(device, len(IDS), [32])
    for _ in range(2):
        wrapper.add_lora_logits(y.float(), x, a, b, 1.0)
    assert len(wrapper.served) == 2
    assert caplog.messages == ["left to vLLM: add_lora_logits on torch.float32 with torch.float16"]


def tracked_layer(b):
    """It loads nothing, so that only the ranks can keep the kernels off the rest of a slot."""
    layer = SimpleNamespace(lora_b_stacked=b, set_lora=lambda *_: None, reset_lora=lambda _: None)
    track(layer)
    return layer


def test_true_ranks_reach_the_kernels(device, backend):
    x, a, b, y = operands(device, len(IDS))
    layer = tracked_layer(b)
    assert ranks_of(b).tolist() == [[RANK] * SLOTS] * 3
    layer.set_lora(0, None, [torch.empty(48, 4), None, torch.empty(16, 9)])
    layer.set_lora(1, None, [torch.empty(64, 2), torch.empty(16, 5)])
    layer.reset_lora(2)
    assert ranks_of(b).T.tolist() == [[4, 0, 9], [5, 5, 5], [0, 0, 0]]

    wrapper, ids = make_wrapper(device, backend), torch.tensor(IDS, device=device)
    assign(wrapper, IDS)
    expected = reference.apply(x, a, b, y, ids, ranks=ranks_of(b))
    wrapper.add_lora_linear(y, x, a, b, 1.0, WIDTHS)
    assert_rows(y, expected, ids)


def test_one_trace_with_no_guards_serves_every_step(device):
    """As vLLM compiles: once, on a step that need not resemble the later ones."""
    wrapper = make_wrapper(device)
    _, a, b, _ = operands(device, 0)
    layer = tracked_layer(b)

    def step(x, y):
        y = y.clone()
        wrapper.add_lora_linear(y, x, a, b, 1.0, WIDTHS)
        wrapper.add_lora_linear(y[:, 48:], x, a[1:], b[1:], 1.0, WIDTHS[1:], add_inputs=False)
        return y

    graphs = []

    def compiler(graph, inputs, **options):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    no_guards = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    compiled = torch.compile(step, fullgraph=True, backend=compiler, options=no_guards)
    for slots, rows in [([-1] * 5, 5), (IDS, 8), ([1], 1), ([-1, -1], 2), (IDS * 3, 24)]:
        assign(wrapper, slots)
        layer.set_lora(0, None, torch.empty(80, rows % RANK))
        x, _, _, y = operands(device, rows)
        for tensor in (x, y) if not graphs else ():
            torch._dynamo.mark_dynamic(tensor, 0)
        got = compiled(x, y)
        harness.assert_same_bits(got, step(x, y))
        assert torch.equal(got, y) == (max(slots) < 0)
    assert len(graphs) == 1


def test_a_head_with_more_labels_than_any_rank_stays_with_vllm(device):
    wrapper = make_wrapper(device)
    assign(wrapper, [0, 1])
    x, head = torch.ones(2, DEPTH, device=device), torch.ones(SLOTS, 1, 513, DEPTH, device=device)
    wrapper.add_shrink(torch.zeros(1, 2, 513, device=device), x, (head,), 1.0)
    assert len(wrapper.served) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [32, MAX_TOKENS])
def test_a_graph_replays_after_shorter_mappings(device, backend, rows):
    wrapper = make_wrapper(device, backend)
    x, a, b, start = operands(device, rows)
    y, hidden = start.clone(), torch.empty(len(a), rows, RANK, device=device)

    def step():
        wrapper.add_lora_linear(y, x, a, b, 1.0, WIDTHS)
        wrapper.add_shrink(hidden, x, a, 1.0)

    assign(wrapper, [token % SLOTS for token in range(rows)])
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    for slots in (IDS, [1] * (rows - 1), [-1] * 3, [0]):
        assign(wrapper, slots)
        y.copy_(start)
        hidden.fill_(NAN)
        graph.replay()
        ids = padded(slots, rows, device)
        assert_rows(y, reference.apply(x, a, b, start, ids), ids)
        assert_rows(hidden, reference.shrink(x, a, ids), ids)


@pytest.mark.gpu
def test_preparing_and_calling_never_sync(device, backend):
    x, a, b, y = operands(device, len(IDS))
    meta = LoRAKernelMeta.make(SLOTS, 8, device, backend=backend)

    def step(ids, hidden, y):
        meta.prepare_tensors(ids)
        lora_shrink(x, a, hidden, *meta.meta_args(len(x)), 1.0)
        lora_expand(hidden, b, y, *meta.meta_args(len(x)), add_inputs=True)

    hidden = torch.zeros(len(a), len(IDS), RANK, device=device)
    inputs = {"ids": torch.tensor(IDS[:5], device=device), "hidden": hidden, "y": y}
    harness.assert_never_syncs(step, inputs)


@pytest.mark.parametrize("state_dtype", [torch.float32, torch.float16])
def test_the_delta_rule_takes_and_gives_v_first_states(device, backend, state_dtype):
    key_dim, value_dim = (128, 128) if harness.ON_GPU else (16, 24)
    bounds, op = [0, 66, 69], Prefill()
    op.backend = backend
    q, k = torch.randn(2, 1, 69, 1, key_dim, device=device).half()
    v = torch.randn(1, 69, 2, value_dim, device=device).half()
    g, beta = torch.rand(2, 1, 69, 2, device=device)
    inputs = (q, k, v, -g / 50, beta)
    state = torch.randn(2, 2, value_dim, key_dim, device=device).to(state_dtype)
    buffer = torch.zeros(80, 2, value_dim, device=device).half()

    cu_seqlens = torch.tensor(bounds, dtype=torch.int32, device=device)
    o, final = op.forward(*inputs, state, True, cu_seqlens, core_attn_out=buffer)
    expected_o, expected_final = gated_delta_rule(
        *inputs, state.mT, bounds=bounds, use_qk_l2norm_in_kernel=True
    )
    assert relative_error([o, final], [expected_o, expected_final.mT]) < 3e-3
    assert torch.equal(buffer[:69], o[0])
    assert not buffer[69:].any()


def test_it_imports_without_vllm_and_is_inert_by_default(monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_VLLM", raising=False)
    lines = [
        f"import sys; sys.path[:] = {sys.path!r}",
        "from tilewright.integrations.vllm import register",
        "register()",
        "print(*sys.modules)",
    ]
    modules = subprocess.check_output([sys.executable, "-c", "\n".join(lines)], text=True).split()
    assert "tilewright.integrations.vllm" in modules
    assert not {"vllm", "transformers"} & set(modules)
