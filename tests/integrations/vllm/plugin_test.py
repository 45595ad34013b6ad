"""The parts of the vLLM integration that need no vLLM, against our oracles.

The vllm_wheel suites run them inside vLLM itself.
"""

from dataclasses import dataclass
from enum import Enum
from types import SimpleNamespace

import pytest
import torch

from kernels.lora import reference
from tests import harness
from tilewright.integrations._compatibility import Incompatible
from tilewright.integrations.vllm import LoRAKernelMeta, lora_expand, lora_shrink
from tilewright.integrations.vllm._lora.experts import Experts
from tilewright.integrations.vllm._lora.punica import Punica
from tilewright.integrations.vllm._lora.ranks import ranks_of, track

pytest_plugins = ["tests.integrations.support"]
pytestmark = pytest.mark.usefixtures("interpreter_only_if_forced")

SLOTS, RANK, DEPTH, WIDTHS = 3, 16, 64, (48, 16, 16)
MAX_TOKENS = 4096 if harness.ON_GPU else 64
IDS = [2, -1, 0, 2, 1, 0, -1]
NAN = float("nan")


Part = Enum("Part", ["LANGUAGE", "TOWER"])


@dataclass
class Mapping:
    index_mapping: list
    prompt_mapping: list
    is_prefill: bool
    type: Part


class PlatformWrapper:
    """What `Punica` asks of the class that it is mixed into. Adapter i + 1 lies in slot i."""

    def __init__(self, max_num_batched_tokens, max_batches, device, **kwargs):
        memory = torch.zeros(3, max_num_batched_tokens, dtype=torch.int64, device=device)
        self._token_lora_indices, self._sampler_indices, self._embeddings_indices = memory
        self.indices_len, self.served, self.looked_up, self.sorted = [0] * 4, [], [], []
        self.token_mapping_meta = SimpleNamespace(prepare_tensors=self.sorted.append)

    def update_metadata(self, mapping):
        self.looked_up.append(len(mapping.index_mapping))
        for place, memory, slots in [
            (0, self._token_lora_indices, [one - 1 for one in mapping.index_mapping]),
            (1, self._sampler_indices, [one - 1 for one in mapping.prompt_mapping]),
            (3, self._embeddings_indices, [100 * one for one in mapping.index_mapping]),
        ]:
            values = torch.tensor(slots, dtype=torch.int64, pin_memory=harness.ON_GPU)
            memory[: len(slots)].copy_(values, non_blocking=True)
            self.indices_len[place] = len(slots)
        self.token_mapping_meta.prepare_tensors(self.token_lora_indices)

    token_lora_indices = property(lambda self: self._token_lora_indices[: self.indices_len[0]])
    sampler_indices = property(lambda self: self._sampler_indices[: self.indices_len[1]])

    def add_shrink(self, *args):
        self.served.append(args)


def make_wrapper(device, backend=None):
    kind = type("Wrapper", (Punica, PlatformWrapper), {"backend": backend})
    return kind(MAX_TOKENS, 8, device, lora_config=SimpleNamespace(max_loras=SLOTS))


@pytest.fixture
def wrapper(device, request):
    """On the test's back end, if it has one."""
    forced = "backend" in request.fixturenames
    return make_wrapper(device, request.getfixturevalue("backend") if forced else None)


def assign(wrapper, tokens, samples=(), part=Part.LANGUAGE):
    ids = ([slot + 1 for slot in slots] for slots in (tokens, samples))
    wrapper.update_metadata(Mapping(*ids, True, part))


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


def assert_adds_lora(wrapper, slots, x, a, b, y, ranks=None):
    ids = padded(slots, len(x), x.device)
    expected = reference.apply(x, a, b, y, ids, ranks=ranks)
    wrapper.add_lora_linear(y, x, a, b, 1.0, tuple(weights.shape[2] for weights in b))
    assert_rows(y, expected, ids)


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
def test_a_batch_may_have_other_rows_than_were_mapped(wrapper, device, backend, rows):
    """vLLM pads a batch after mapping it. A longer step before it must leave nothing behind."""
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


def test_a_cross_decoder_takes_the_adapters_of_the_tokens_that_it_is_given(device, backend):
    wrapper, tokens = make_wrapper(device, backend), [1, 4, 5]
    assign(wrapper, IDS)
    tensors = operands(device, len(IDS))
    with wrapper.only_tokens(torch.tensor(tokens, dtype=torch.int32, device=device)):
        assert_adds_lora(wrapper, [IDS[token] for token in tokens], *tensors)
    assert_adds_lora(wrapper, IDS, *tensors)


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


def test_no_method_takes_an_argument_that_it_would_ignore(wrapper, device):
    x, a, b, y = operands(device, 4)
    with pytest.raises(TypeError, match="row_scales"):
        wrapper.add_lora_linear(y, x, a, b, 1.0, WIDTHS, row_scales=x[:, 0])
    with pytest.raises(ValueError, match=r"output_slices must be the widths of b, \[48, 16, 16\]"):
        wrapper.add_lora_linear(y, x, a, b, 1.0, (40, 24, 16))


def test_a_step_with_no_adapter_launches_nothing(wrapper, device, calls):
    x, a, b, y = operands(device, 4)
    assign(wrapper, [0, 1, 2, 0], [0])
    assign(wrapper, [-1] * 4)
    wrapper.add_lora_linear(y, x, a, b, 1.0, WIDTHS)
    wrapper.add_lora_logits(y, x, a[0], b[0], 1.0)
    assert {name for name, _ in calls} == {"lora_plan_update"}


@pytest.mark.parametrize("mapped", [False, True], ids=["before any mapping", "with no adapter"])
def test_a_tower_always_launches_so_that_its_one_graph_holds_the_kernels(device, mapped, calls):
    wrapper = make_wrapper(device)
    x, a, b, start = operands(device, 4)
    if mapped:
        assign(wrapper, [-1] * 4, part=Part.TOWER)
    wrapper.add_lora_linear(y := start.clone(), x, a, b, 1.0, WIDTHS)
    assert calls[-1][0] == "lora_apply"
    assert torch.equal(y, start)


def test_vllm_neither_sorts_nor_looks_up_each_token_unless_its_kernels_need_it(device):
    alone, shared = make_wrapper(device), make_wrapper(device)
    shared.share_with_vllm()
    for wrapper in (alone, shared):
        assign(wrapper, IDS * 9, IDS)
    assert (alone.looked_up, len(alone.sorted)) == ([SLOTS + 1], 0)
    assert (shared.looked_up, len(shared.sorted)) == ([9 * len(IDS)], 1)
    assert alone.indices_len == shared.indices_len
    for name in ("_token_lora_indices", "_sampler_indices", "_embeddings_indices"):
        assert torch.equal(getattr(alone, name), getattr(shared, name))


def test_fp32_logits_keep_their_own_precision(device, backend):
    wrapper, ids = make_wrapper(device, backend), torch.tensor(IDS, device=device)
    assign(wrapper, IDS, IDS)
    x, a, b, y = operands(device, len(IDS), [32])
    start = 1000 + torch.rand(y.shape, device=device)  # fp16 would keep none of the fraction
    wrapper.add_lora_logits(logits := start.clone(), x, a[0], b[0], 1.0)
    assert_rows(logits - start, reference.apply(x, a, b, torch.zeros_like(y), ids), ids)


def tracked_layer(b):
    """It loads nothing, so that only the ranks can keep the kernels off the rest of a slot."""
    layer = SimpleNamespace(lora_b_stacked=b, set_lora=lambda *_: None, reset_lora=lambda _: None)
    track(layer)
    return layer


def test_true_ranks_reach_the_kernels(wrapper, device, backend):
    x, a, b, y = operands(device, len(IDS))
    layer = tracked_layer(b)
    assert ranks_of(b).tolist() == [[RANK] * SLOTS] * 3
    layer.set_lora(0, None, [torch.empty(48, 4), None, torch.empty(16, 9)])
    layer.set_lora(1, None, [torch.empty(64, 2), torch.empty(16, 5)])
    layer.reset_lora(2)
    assert ranks_of(b).T.tolist() == [[4, 0, 9], [5, 5, 5], [0, 0, 0]]

    assign(wrapper, IDS)
    assert_adds_lora(wrapper, IDS, x, a, b, y, ranks_of(b))


@pytest.mark.parametrize("part", [slice(0, 2), slice(1, 3)], ids=["first", "last"])
def test_a_model_may_call_with_some_of_a_layers_stacks(part, wrapper, device):
    x, a, b, y = operands(device, len(IDS))
    tracked_layer(b)
    assign(wrapper, IDS)
    assert_adds_lora(wrapper, IDS, x, a[part], b[part], y)


def test_one_trace_with_no_guards_serves_every_step(wrapper, device):
    """As vLLM compiles: once, on a step that need not resemble the later ones."""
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


def test_a_head_with_more_labels_than_any_rank_stays_with_vllm(wrapper, device):
    assign(wrapper, [0, 1])
    x, head = torch.ones(2, DEPTH, device=device), torch.ones(SLOTS, 1, 513, DEPTH, device=device)
    wrapper.add_shrink(torch.zeros(1, 2, 513, device=device), x, (head,), 1.0)
    assert len(wrapper.served) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("mapped", [False, True], ids=["before any mapping", "after one"])
@pytest.mark.parametrize("rows", [32, MAX_TOKENS])
def test_a_graph_replays_after_shorter_and_longer_mappings(wrapper, device, backend, rows, mapped):
    x, a, b, start = operands(device, rows)
    guards = harness.Guards()
    y = guards.place(start, written=True)
    hidden = guards.place(torch.empty(len(a), rows, RANK, device=device), written=True)

    def step():
        wrapper.add_lora_linear(y, x, a, b, 1.0, WIDTHS)
        wrapper.add_shrink(hidden, x, a, 1.0)

    if mapped:
        assign(wrapper, [token % SLOTS for token in range(rows)])
    replay = harness.replay_of(step)
    for slots in (IDS, [1] * (rows - 1), [-1] * 3, [0], IDS * (MAX_TOKENS // len(IDS))):
        assign(wrapper, slots)
        y.copy_(start)
        hidden.fill_(NAN)
        replay()
        ids = padded(slots, rows, device)
        assert_rows(y, reference.apply(x, a, b, start, ids), ids)
        assert_rows(hidden, reference.shrink(x, a, ids), ids)
        guards.assert_intact()


def repeatable(step):
    """On a GPU, as vLLM repeats a step: from a graph."""
    return harness.replay_of(step) if harness.ON_GPU else step


@pytest.mark.parametrize("rows", [8, MAX_TOKENS])
def test_a_layer_and_its_lora_in_one_follow_each_mapping(wrapper, device, rows):
    x, a, b, _ = operands(device, rows)
    x, a, b = x.bfloat16(), [one.bfloat16() for one in a], [one.bfloat16() for one in b]
    weight = (torch.randn(sum(WIDTHS), DEPTH, device=device) / 8).bfloat16()
    bias, y = weight[:, 0].contiguous(), x.new_empty(rows, sum(WIDTHS))
    bare = x.double() @ weight.double().T + bias
    step = repeatable(lambda: y.copy_(wrapper.linear(x, weight, a, b, bias)))
    for slots in (IDS * (MAX_TOKENS // len(IDS)), IDS, [-1] * 3, [0]):
        assign(wrapper, slots)
        step()
        expected = reference.apply(x, a, b, bare, padded(slots, rows, device))
        assert ((y - expected).norm(dim=1) < 1e-2 * expected.norm(dim=1)).all()


def test_only_our_cuda_gemm_may_replace_torchs(wrapper, device, calls):
    _, a, b, _ = operands(device, 0)
    weight = torch.zeros(sum(WIDTHS), DEPTH, device=device).half()
    if harness.ON_GPU and torch.cuda.get_device_capability() == (9, 0):
        wrapper.require_linear(weight, a, b)
        assert calls[-1][0] == "lora_linear"
    else:
        with pytest.raises(Incompatible, match="lora_linear: the cuda back end cannot serve"):
            wrapper.require_linear(weight, a, b)


class ExpertsStep:
    """The two calls that vLLM makes for a layer of four experts, of which a token takes two."""

    def __init__(self, wrapper, device, rows):
        def normal(*shape):
            return (torch.randn(shape, device=device) / shape[-1] ** 0.5).half()

        self.x, self.a, self.b = normal(rows, DEPTH), *normal(2, SLOTS, 4, DEPTH, DEPTH)
        self.a, self.b = self.a[:, :, :RANK].contiguous(), self.b[..., :RANK].contiguous()
        self.routes, self.chosen = torch.randn(rows, 4, device=device).topk(2)
        self.up, self.down = self.x.new_empty(2, rows, 2, DEPTH)
        self.enabled = torch.ones(SLOTS + 1, dtype=torch.int32, device=device)
        self.experts = Experts(wrapper, 4, 2, 1, RANK * self.enabled[:SLOTS].repeat(2, 1))

    def __call__(self):
        stacks, sizes = ([self.a], [self.b]), (len(self.x), 2, SLOTS, self.enabled)
        operands = self.up.zero_(), self.x, *stacks, self.chosen, self.routes, None, None, None
        sort = self.experts.add_lora_w13(*operands, *sizes, 4, 2, 1, False, False)
        operands = self.down.zero_(), self.up.flatten(0, 1), *stacks, self.routes, *sort
        self.experts.add_lora_w2(*operands, sizes[0], None, None, *sizes[1:], 2, False, 0, False)


@pytest.mark.parametrize("rows", [8, MAX_TOKENS])
def test_experts_follow_each_mapping(wrapper, device, rows):
    layer = ExpertsStep(wrapper, device, rows)
    step, weights = repeatable(layer), layer.b.double() @ layer.a.double()
    for slots in (IDS * (MAX_TOKENS // len(IDS)), IDS, [-1] * 3, [0]):
        assign(wrapper, slots)
        step()
        ids = padded(slots, rows, device)[:, None]
        own = weights[ids, layer.chosen] * (ids >= 0)[..., None, None]
        assert_rows(layer.up, (own @ layer.x.double()[:, None, :, None])[..., 0])
        down = (own @ layer.up.double()[..., None])[..., 0]
        assert_rows(layer.down, layer.routes[..., None] * down)


@pytest.mark.gpu
def test_a_step_of_the_wrapper_never_syncs(wrapper, device):
    x, a, b, y = operands(device, len(IDS))
    experts = ExpertsStep(wrapper, device, len(IDS))

    def step(y):
        assign(wrapper, IDS, IDS)
        experts()
        wrapper.add_lora_linear(y, x, a, b, 1.0, WIDTHS)

    harness.assert_never_syncs(step, {"y": y})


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


def test_it_imports_without_vllm_and_is_inert_by_default(monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_VLLM", raising=False)
    code = "import sys, tilewright.integrations.vllm as ours; ours.register(); print(*sys.modules)"
    modules = harness.run_python(code).split()
    assert "tilewright.integrations.vllm" in modules
    assert not {"vllm", "transformers"} & set(modules)
