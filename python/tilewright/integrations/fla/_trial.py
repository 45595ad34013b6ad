"""Compares our reading of a call with flash-linear-attention's own references, on the CPU."""

import importlib
from typing import Any

import torch
import torch.nn.functional as F

from tilewright.integrations._compatibility import Incompatible, mentioned_names, require_close
from tilewright.integrations.fla._arguments import GATES, OPERANDS, Signature, call
from tilewright.integrations.fla._entries import Entry

_BATCH, _TOKENS, _HEADS, _KEY_DIM, _VALUE_DIM = 2, 5, 2, 8, 4


def require_compatible(entry: Entry) -> None:
    missing = {*OPERANDS, *GATES} - mentioned_names(entry.function)
    if missing:
        raise Incompatible(f"it does not take {', '.join(sorted(missing))}")

    q, k = F.normalize(torch.randn(2, _BATCH, _TOKENS, _HEADS, _KEY_DIM), dim=-1)
    raw = torch.randn(q.shape if entry.is_kda else q.shape[:3])
    gates = {"A_log": torch.randn(_HEADS), "dt_bias": torch.randn(raw.shape[2:].numel())}
    shared: dict[str, Any] = {
        "q": q,
        "k": k,
        "v": torch.randn(_BATCH, _TOKENS, _HEADS, _VALUE_DIM),
        "beta": torch.rand(q.shape[:3]),
        "initial_state": torch.randn(_BATCH, _HEADS, _KEY_DIM, _VALUE_DIM),
        "output_final_state": True,
    }
    package = importlib.import_module(f"fla.ops.{entry.rule}")
    gate = package.naive_kda_gate if entry.is_kda else package.naive_gdn_gate
    theirs = getattr(package, f"naive_recurrent_{entry.rule}")(**shared, g=gate(raw, **gates))
    arguments = Signature(entry).bind((), shared | gates | {"g": raw, "use_gate_in_kernel": True})
    ours = call(entry, arguments, "torch")
    for what, *pair in zip(("its output", "its final state"), ours, theirs, strict=True):
        require_close(what, *pair)
