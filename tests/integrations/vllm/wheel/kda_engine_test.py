"""Whole engines on Kimi Linear, as in `engine_test.py`. MLA has no stand-in, so all is KDA."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.integrations.vllm import kimi_stand_ins
from tests.integrations.vllm.wheel import engine_test
from tests.integrations.vllm.wheel.engine_test import TINY, environment, run_engine, summary

# isort: split
from tools.serve_bench import model

__all__ = ["environment"]
pytest_plugins = ["tests.integrations.vllm.wheel.support"]

KDA = {"num_heads": 2, "head_dim": 32, "short_conv_kernel_size": 4}
KDA |= {"kda_layers": [1], "full_attn_layers": []}
KIMI = TINY | {"model_type": "kimi_linear", "linear_attn_config": KDA, "rms_norm_eps": 1e-5}
KIMI |= {"num_hidden_layers": 1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SERVED = "KDA's decode in 1 layer and KDA's prefill in 1 layer. Left to vLLM: "
VARIANTS = {
    "default": ({}, "all else"),
    "two_ranks": ({"tensor_parallel_size": 2}, "all else"),
    "drafts": (
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
        "KDA's draft tokens in 1 layer",
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_kimi_linear(variant, tmp_path, monkeypatch):
    declaration = tmp_path / "site" / "kimi_stand_ins-0.dist-info"
    declaration.mkdir()
    (declaration / "METADATA").write_text("Name: kimi_stand_ins\nVersion: 0\n")
    (declaration / "entry_points.txt").write_text(kimi_stand_ins.ENTRY_POINT)
    monkeypatch.setenv("VLLM_PLUGINS", os.environ["VLLM_PLUGINS"] + ",kimi_stand_ins")

    weights, reference = tmp_path / "model", model.RandomModel(KIMI, 0, 0, torch.device("cpu"))
    reference._model.save_pretrained(weights)  # with the names of the published checkpoint
    tensors = load_file(weights / "model.safetensors")  # transformers renames dense MLPs too
    dense = {name.replace("block_sparse_moe", "mlp"): x.clone() for name, x in tensors.items()}
    save_file(dense, weights / "model.safetensors")
    config = KIMI | {"architectures": ["KimiLinearForCausalLM"]}
    (weights / "config.json").write_text(json.dumps(config))
    reference.offload()

    monkeypatch.setattr(engine_test, "ADAPTERS", 0)
    options, left = VARIANTS[variant]
    options = options | {"enable_lora": False, "block_size": 128}
    options["kernel_config"] = {"enable_jit_warmup": False}  # it cannot warm the interpreter up
    log = run_engine(tmp_path / "engine", weights, reference, options)
    assert summary(log).startswith(SERVED + left)
