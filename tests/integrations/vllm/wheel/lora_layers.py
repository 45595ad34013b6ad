"""vLLM's LoRA layers on this rank, beside what the whole layers give in fp64.

Run as a program, it is one of two ranks: lora_layers.py RANK STORE.
"""

import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch.nn import functional

from tests.integrations.vllm import stand_ins
from tests.integrations.vllm.wheel.support import DTYPE, load_model

# isort: split
from vllm import distributed
from vllm.config import LoRAConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.lora import layers as lora_layers
from vllm.lora.punica_wrapper import get_punica_wrapper
from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU
from vllm.model_executor.layers import linear, utils
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.platforms import current_platform

from tilewright.integrations import vllm as integration
from tilewright.integrations.vllm._lora.adoption import describe
from tilewright.integrations.vllm._lora.punica import Punica

WIDTH, INNER, EXPERTS, TOP_K, MAX_RANK, MAX_TOKENS = 64, 32, 8, 2, 16, 32
ID_OF_SLOT = [7, None, 3, 9]
RANK_OF_SLOT = {0: 16, 2: 6, 3: 8}
TOKEN_IDS = (3, 3, 0, 7, 9, 9, 0, 3)

# Each layer's class, its base with the sizes that follow its input's, and the widths of its slices.
DENSE = {
    "replicated": ("ReplicatedLinear", linear.ReplicatedLinear, [48], [48]),
    "column": ("ColumnParallelLinear", linear.ColumnParallelLinear, [48], [48]),
    "row": ("RowParallelLinear", linear.RowParallelLinear, [48], [48]),
    "gate_up": (
        "MergedColumnParallelLinear",
        linear.MergedColumnParallelLinear,
        [[48] * 2],
        [48] * 2,
    ),
    "qkv": ("MergedQKVParallelLinear", linear.QKVParallelLinear, [16, 4, 2], [64, 32, 32]),
}
EXPERT_LAYOUTS = ("three matrices", "two matrices", "shared", "no gate")


class OnGpuWrapper(Punica, PunicaWrapperGPU):
    pass


def stand_in(patch):
    stand_ins.stand_in_for_experts(patch)
    stand_ins.fuse_linear_layers_here(patch)
    patch(utils, "dispatch_cpu_unquantized_gemm", stand_ins.plain_linear)


@contextmanager
def configured(expert_parallel=False, **options):
    """Gives a configuration and a wrapper. The plug-in must be loaded."""
    config = VllmConfig()
    config.lora_config = LoRAConfig(
        MAX_RANK, max_loras=len(ID_OF_SLOT), lora_dtype=DTYPE, **options
    )
    config.parallel_config.enable_expert_parallel = expert_parallel
    with set_current_vllm_config(config), torch.no_grad():
        sizes = MAX_TOKENS, 8, "cpu"
        get_punica_wrapper(*sizes, lora_config=config.lora_config)  # the plug-in starts here
        yield config, OnGpuWrapper(*sizes, lora_config=config.lora_config)


def assign(wrapper, ids):
    mapping = lora_layers.LoRAMapping(ids, ids[:1])
    wrapper.update_metadata(mapping, ID_OF_SLOT, len(ID_OF_SLOT) + 1, 100)


def normal(*shape):
    return (torch.randn(shape) / shape[-1] ** 0.5).to(DTYPE)


def with_adapter(weight, adapters, adapter):
    """`adapters` has A and B by slot."""
    a, b = adapters[ID_OF_SLOT.index(adapter)] if adapter else (weight[..., :0, :], weight[..., :0])
    return weight.double() + b.double() @ a.double()


class Dense:
    def __init__(self, name, config, wrapper):
        torch.manual_seed(1)
        kind, base, sizes, self._widths = DENSE[name]
        self._name, self.base = name, base(WIDTH, *sizes, bias=True, params_dtype=DTYPE)
        self._weight, self._bias = (
            normal(sum(self._widths), WIDTH),
            normal(sum(self._widths), 1)[:, 0],
        )
        for parameter, whole in ((self.base.weight, self._weight), (self.base.bias, self._bias)):
            parameter.weight_loader(parameter, whole)
        self.base.quant_method.process_weights_after_loading(self.base)

        sharded = config.lora_config.fully_sharded_loras
        self.layer = getattr(lora_layers, f"{kind}With{'Sharded' * sharded}LoRA")(self.base)
        self.layer.create_lora_weights(len(ID_OF_SLOT), config.lora_config)
        self.layer.set_mapping(wrapper)
        self._adapters = {}
        for slot, rank in RANK_OF_SLOT.items():
            a = [normal(rank, WIDTH) for _ in self._widths]
            b = [normal(width, rank) for width in self._widths]
            self._adapters[slot] = torch.cat(a), torch.block_diag(*b)
            self.layer.set_lora(slot, *((a, b) if len(a) > 1 else (a[0], b[0])))

    def __call__(self, x):
        return self.layer(self._own(x, [WIDTH]) if self._name == "row" else x)[0]

    def expected(self, x, ids):
        weights = torch.stack([with_adapter(self._weight, self._adapters, one) for one in ids])
        y = (weights @ x.double()[..., None])[..., 0] + self._bias
        return y if self._name in ("row", "replicated") else self._own(y, self._widths)

    def _own(self, rows, widths):
        parts = (part.chunk(self.base.tp_size, -1) for part in rows.split(widths, -1))
        return torch.cat([part[self.base.tp_rank] for part in parts], -1)


class Routed:
    """A layer of experts, whose router's logits are the first columns of its input."""

    def __init__(self, layout, config, wrapper):
        torch.manual_seed(1)
        self._config, gated, fused = config, layout != "no gate", layout == "two matrices"
        config.lora_config.enable_moe_shared_loras = shared = layout == "shared"
        options = {"activation": "silu" if gated else "silu_no_mul", "params_dtype": DTYPE}
        options["ckpt_names"] = "gate_proj", "down_proj", "up_proj" if gated else None
        prefix = f"layers.{len(config.compilation_config.static_forward_context)}.experts"
        with mock.patch.object(moe_config, "current_platform", wraps=current_platform) as platform:
            platform.is_xpu.return_value = not gated  # on a CPU, vLLM insists on a gate
            base = FusedMoEFactory(EXPERTS, TOP_K, WIDTH, INNER, prefix=prefix, **options)
        shapes = {"w1": (INNER, WIDTH), "w2": (WIDTH, INNER), "w3": (INNER, WIDTH)}
        self._weights = {name: normal(EXPERTS, *shape) for name, shape in shapes.items()}
        if not gated:
            del self._weights["w3"]
        self._load(base.routed_experts)

        self.layer = (lora_layers.FusedMoE3DWithLoRA if fused else lora_layers.FusedMoEWithLoRA)(
            base
        )
        model = SimpleNamespace(architectures=["Model"])
        self.layer.create_lora_weights(len(ID_OF_SLOT), config.lora_config, model)
        self.layer.set_mapping(wrapper)
        self._adapters = {name: {} for name in shapes}
        local = self.layer.local_num_experts
        own = slice(self.layer.ep_rank * local, (self.layer.ep_rank + 1) * local)
        for slot, rank in RANK_OF_SLOT.items():
            a1, a3 = normal(2, 1 if shared else EXPERTS, rank, WIDTH)
            b1, b3 = normal(2, EXPERTS, INNER, rank)
            a2, b2 = (
                normal(EXPERTS, rank - 2, INNER),
                normal(1 if shared else EXPERTS, WIDTH, rank - 2),
            )
            a, b = [a1, a2, a1 if fused else a3], [b1, b2, b3]
            for name, *pair in zip(shapes, a, b, strict=True):
                self._adapters[name][slot] = pair
            if fused:
                a, b = a[:2], [torch.cat([b1, b3], dim=1), b2]
            self.layer.set_lora(
                slot, *([m if len(m) == 1 else m[own] for m in ms] for ms in (a, b))
            )

    def _load(self, experts):
        for name, weights in self._weights.items():
            parameter = experts.w2_weight if name == "w2" else experts.w13_weight
            for expert, weight in enumerate(weights):
                parameter.weight_loader(parameter, weight, "weight", name, expert)
        experts.quant_method.process_weights_after_loading(experts)

    def __call__(self, x):
        with set_forward_context(None, self._config, num_tokens=len(x)):
            return self.layer(x.clone(), x[:, :EXPERTS].contiguous())

    def expected(self, x, ids):
        rows = []
        for row, adapter in zip(x.double(), ids, strict=True):
            w1, w2, *w3 = (
                with_adapter(w, self._adapters[n], adapter) for n, w in self._weights.items()
            )
            inner = functional.silu(w1 @ row) * (w3[0] @ row if w3 else 1)
            logits, chosen = row[:EXPERTS].topk(TOP_K)
            rows.append(logits.softmax(0) @ (w2 @ inner[..., None])[chosen, :, 0])
        return torch.stack(rows)


def assert_right(case, wrapper, ids=TOKEN_IDS, rows=None):
    rows = rows or len(ids)
    assign(wrapper, ids)
    x = torch.randn(rows, WIDTH).to(DTYPE)
    expected = case.expected(x, (*ids, *[0] * rows)[:rows])
    assert ((case(x) - expected).norm(dim=1) < 5e-3 * expected.norm(dim=1)).all()


def run_rank(rank, store):
    """Prints each layer that has passed, and what serves it."""
    config = VllmConfig()
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(2, rank, f"file://{store}", rank, "gloo")
        distributed.initialize_model_parallel(2)
    integration.register()
    stand_in(setattr)
    split = ("column", "row", "gate_up", "qkv")
    for how, kind, names, options in [
        ("split", Dense, split, {}),
        ("fully sharded", Dense, split, {"fully_sharded_loras": True}),
        ("split", Routed, EXPERT_LAYOUTS, {}),
        ("dealt out", Routed, EXPERT_LAYOUTS, {"expert_parallel": True}),
    ]:
        for name in names:
            with configured(**options) as (config, wrapper):
                case = kind(name, config, wrapper)
                load_model(case.layer)
                assert_right(case, wrapper)
                print("passed:", name, how, *describe(case.layer), sep=", ")
    with configured(fully_sharded_loras=True) as (config, wrapper):
        print("left:", *describe(Routed("three matrices", config, wrapper).layer), sep=", ")


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
