"""Lets Kimi's layers of the real vLLM run on a CPU. Their Triton kernels are interpreted."""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType, SimpleNamespace

import pytest
import torch
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import ASTTransformer

from kernels.gated_delta_rule.kda_reference import kda
from tests.harness.interpreter import count_in_tensors
from tests.integrations.vllm.stand_ins import _triton_convolution

ENTRY_POINT = f"[vllm.general_plugins]\nkimi_stand_ins = {__name__}:register\n"
_RAW = {"state_v_first": True, "use_qk_l2norm_in_kernel": True, "use_beta_sigmoid_in_kernel": True}


def register():
    """For a whole engine, beside `stand_ins.register`."""
    from vllm.v1.worker import workspace

    workspace.init_workspace_manager(torch.device("cpu"))
    torch.cuda.Stream = type("Stream", (), {"__new__": lambda *_, **__: None})
    stand_in_for_kimi(pytest.MonkeyPatch())


def stand_in_for_kimi(monkeypatch):
    from vllm.model_executor.layers.mamba.gdn import kimi_gdn_linear_attn as linear
    from vllm.models.kimi_k3.nvidia import kda as k3
    from vllm.triton_utils import tl

    import_module("vllm.models.kimi_k3.nvidia.ops.third_party.kda")
    patch = monkeypatch.setattr
    for layers in (linear, k3):
        patch(layers, "causal_conv1d_update", _triton_convolution())
        patch(layers, "gather_initial_states", _gather)
    patch(ASTTransformer, "visit_For", count_in_tensors, raising=False)
    patch(Autotuner, "prune_configs", lambda tuner, _: tuner.configs[:1])
    patch(Autotuner, "_bench", lambda *_, **__: [0.0])
    # The interpreter replaces `tl.exp` and the like as a kernel starts, too late for an alias.
    for name, module in list(sys.modules.items()):
        if "third_party.kda" in name or "flash_linear_attention" in name:
            for alias in {"exp", "exp2", "log", "gather"} & vars(module).keys():
                patch(module, alias, lambda *x, alias=alias, **k: getattr(tl, alias)(*x, **k))


def _gather(pool, rows, resumes):
    """In vLLM 0.33, its kernel refuses a CPU."""
    return pool[rows].where(resumes[:, None, None, None], 0)


def stand_in_for_flashkda(monkeypatch):
    """Sends K3's prefill the way that it takes on Hopper, with the oracle for the extension."""
    from vllm.models.kimi_k3.nvidia import kda as k3

    extension = SimpleNamespace(fwd=_flashkda, get_workspace_size=lambda *_: 1)
    monkeypatch.setitem(sys.modules, "vllm._flashkda_C", ModuleType("vllm._flashkda_C"))
    monkeypatch.setattr(torch.ops, "_flashkda_C", extension)
    monkeypatch.setattr(k3, "is_flashkda_supported", lambda *_: True)


def _flashkda(q, k, v, g, beta, scale, out, workspace, A_log, dt_bias, bound, *rest, **named):
    names = "initial_state", "final_state", "cu_seqlens", "checkpoint_state", "checkpoint_offsets"
    given = SimpleNamespace(**dict(zip(names, rest, strict=False)), **named)
    rule = partial(kda, g, A_log, dt_bias, bound, q=q, k=k, v=v, beta=beta, scale=scale, **_RAW)
    bounds = given.cu_seqlens.tolist()
    out[:], given.final_state[:] = rule(state=given.initial_state, bounds=bounds)
    for n, offset in enumerate(given.checkpoint_offsets.tolist()):
        head = [bounds[n], bounds[n] + offset]
        given.checkpoint_state[n] = rule(state=given.initial_state[n, None], bounds=head)[1][0]
