"""SGLang's layers under its own LoRA manager and pool, and what they must give in fp64."""

import re
from types import SimpleNamespace

import torch
import transformers
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.layers import linear
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding
from sglang.srt.lora.lora_manager import LoRAManager
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from torch import nn

from tests.integrations.sglang.wheel.on_cpu import DTYPE

HIDDEN, HEAD, WIDTH, VOCABULARY, EXPERTS, TOP_K, SLOTS = 64, 16, 32, 64, 4, 2, 3
ADAPTERS = {"wide": (16, 32), "narrow": (8, 4), "odd": (3, 6)}  # rank and alpha
CONFIG = {"hidden_size": HIDDEN, "head_dim": HEAD, "vocab_size": VOCABULARY}
CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
CONFIG |= {"intermediate_size": WIDTH, "q_lora_rank": 24, "kv_lora_rank": 8, "qk_rope_head_dim": 8}

# For each of SGLang's layers: its input's width, and the width of each projection that it stacks.
LINEAR = {
    "self_attn.qkv_proj": (HIDDEN, {"q_proj": HIDDEN, "k_proj": 2 * HEAD, "v_proj": 2 * HEAD}),
    "self_attn.o_proj": (HIDDEN, {"o_proj": HIDDEN}),
    "self_attn.fused_qkv_a_proj_with_mqa": (HIDDEN, {"q_a_proj": 24, "kv_a_proj_with_mqa": 16}),
    "mlp.gate_up_proj": (HIDDEN, {"gate_proj": WIDTH, "up_proj": WIDTH}),
    "mlp.down_proj": (WIDTH, {"down_proj": HIDDEN}),
}
_EXPERT = {"gate_proj": (HIDDEN, WIDTH), "up_proj": (HIDDEN, WIDTH), "down_proj": (WIDTH, HIDDEN)}


def normal(*shape):
    return (torch.randn(shape) / shape[-1] ** 0.5).to(DTYPE)


class Model(nn.Module):
    """One decoder layer's modules. Each adapter touches every projection."""

    def __init__(self, backend="csgmv", max_rank=16, also=()):
        super().__init__()
        self.config, block, self.projections = self.parts()
        self.model = nn.Module()
        self.model.embed_tokens = VocabParallelEmbedding(VOCABULARY, HIDDEN, params_dtype=DTYPE)
        self.model.layers = nn.ModuleList([block])
        for parameter in self.parameters():
            parameter.data = normal(*parameter.shape)
        targets = sorted({name.rpartition(".")[2] for name in self.projections})
        options = {"lora_backend": backend, "max_lora_rank": max_rank, "server_args": None}
        options |= {"target_modules": [*targets, *also], "load_config": LoadConfig()}
        self.manager = LoRAManager(self, self.config, SLOTS, dtype=DTYPE, **options)
        self.updates, self.ids = {}, {None: None}
        for name, (rank, alpha) in ADAPTERS.items():
            self._load(name, {"r": rank, "lora_alpha": alpha, "target_modules": targets})

    def _load(self, adapter, config):
        tensors, rank = {}, config["r"]
        for name, (k, width) in self.projections.items():
            a = tensors.setdefault(self._key(name, "A"), normal(rank, k))
            b = tensors.setdefault(self._key(name, "B"), normal(width, rank))
            self.updates[adapter, name] = config["lora_alpha"] / rank * b.double() @ a.double()
        reference = LoRARef(lora_name=adapter, lora_path=adapter, pinned=False)
        config |= {"peft_type": "LORA"}
        result = self.manager.load_lora_adapter_from_tensors(reference, tensors, config)
        assert result.success, result.error_message
        self.ids[adapter] = reference.lora_id

    def _key(self, name, letter):
        """Experts may share the matrices that face the residual. The first one holds those."""
        if self.manager.experts_shared_outer_loras and ("down" in name) == (letter == "B"):
            name = re.sub(r"\d+", "0", name)
        return f"base_model.model.model.layers.0.{name}.lora_{letter}.weight"

    def layer(self, name):
        return self.model.layers[0].get_submodule(name)

    def update(self, adapter, *names):
        """What an adapter adds to the weight that stacks these projections."""
        return torch.cat([self.updates[adapter, name] for name in names]) if adapter else 0

    def step(self, adapters, lengths=None, drafts=0):
        """Routes a batch: a decode, unless it has `lengths`. Returns each token's adapter."""
        mode = ForwardMode.TARGET_VERIFY if drafts else ForwardMode.DECODE
        mode = ForwardMode.EXTEND if lengths else mode
        lengths = lengths or [drafts or 1] * len(adapters)
        batch = SimpleNamespace(
            forward_mode=mode,
            batch_size=len(adapters),
            lora_ids=[self.ids[adapter] for adapter in adapters],
            extend_seq_lens=torch.tensor(lengths),
            extend_seq_lens_cpu=lengths,
            extend_num_tokens=sum(lengths),
            spec_info=SimpleNamespace(draft_token_num=drafts),
            is_prefill_only=False,
            return_logprob=False,
        )
        self.manager.fetch_new_loras(set(batch.lora_ids))
        self.manager.prepare_lora_batch(batch)
        return [one for one, length in zip(adapters, lengths, strict=True) for _ in range(length)]


class Dense(Model):
    def parts(self):
        options = {"params_dtype": DTYPE, "bias": True}
        attention = {
            "qkv_proj": linear.QKVParallelLinear(HIDDEN, HEAD, 4, 2, **options),
            "o_proj": linear.RowParallelLinear(HIDDEN, HIDDEN, **options),
            "fused_qkv_a_proj_with_mqa": linear.ReplicatedLinear(
                HIDDEN, 40, skip_bias_add=True, **options
            ),
        }
        options["bias"] = False
        mlp = {
            "gate_up_proj": linear.MergedColumnParallelLinear(HIDDEN, [WIDTH] * 2, **options),
            "down_proj": linear.RowParallelLinear(WIDTH, HIDDEN, **options),
        }
        block = nn.ModuleDict({"self_attn": nn.ModuleDict(attention), "mlp": nn.ModuleDict(mlp)})
        projections = {
            _beside(name, part): (k, width)
            for name, (k, parts) in LINEAR.items()
            for part, width in parts.items()
        }
        return transformers.PretrainedConfig(**CONFIG), block, projections

    def expected(self, name, x, adapters):
        """Rows past `adapters` are padding."""
        base, parts = self.layer(name).base_layer, [_beside(name, p) for p in LINEAR[name][1]]
        adapters = adapters + [None] * (len(x) - len(adapters))
        weights = [base.weight.double() + self.update(adapter, *parts) for adapter in adapters]
        y = torch.einsum("tnk,tk->tn", torch.stack(weights), x.double())
        return y if base.bias is None or base.skip_bias_add else y + base.bias


class Sparse(Model):
    def parts(self):
        experts = FusedMoE(EXPERTS, HIDDEN, WIDTH, layer_id=0, top_k=TOP_K, params_dtype=DTYPE)
        block = nn.ModuleDict({"mlp": nn.ModuleDict({"experts": experts})})
        projections = {
            f"mlp.experts.{expert}.{part}": sizes
            for expert in range(EXPERTS)
            for part, sizes in _EXPERT.items()
        }
        sizes = {"num_experts": EXPERTS, "moe_intermediate_size": WIDTH}
        return transformers.PretrainedConfig(**CONFIG, **sizes), block, projections

    def run(self, adapters):
        """The layer's output for random tokens and routes, and what it must be."""
        layer, x = self.layer("mlp.experts"), torch.randn(len(adapters), HIDDEN).to(DTYPE)
        logits = torch.randn(len(x), EXPERTS)
        routes, chosen = logits.softmax(1).topk(TOP_K)
        expected = torch.zeros_like(x, dtype=torch.float64)
        for token, adapter in enumerate(adapters):
            for route, expert in zip(routes[token], chosen[token].tolist(), strict=True):
                gate, up, down = (f"mlp.experts.{expert}.{part}" for part in _EXPERT)
                w13 = layer.base_layer.w13_weight[expert].double() + self.update(adapter, gate, up)
                w2 = layer.base_layer.w2_weight[expert].double() + self.update(adapter, down)
                gated, values = (w13 @ x[token].double()).chunk(2)
                expected[token] += route * w2 @ (nn.functional.silu(gated) * values)
        return layer(x, StandardTopKOutput(routes, chosen.int(), logits)), expected


def _beside(name, part):
    return f"{name.rpartition('.')[0]}.{part}"
