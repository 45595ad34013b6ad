"""flash-linear-attention's keywords, in terms of ours. A call that has none never comes here."""

import math
from typing import Any

import torch
from torch import Tensor

from tilewright._runtime.checks import Checker
from tilewright.ops.gated_delta_rule.defaults import new_states

Keywords = dict[str, Any]

_TRANSLATED = ("use_gate_in_kernel", "transpose_state_layout")
_OF_STATES = ("initial_state", "output_final_state")  # only a decode step lacks these as its own

# These steer that library's kernels or its backward pass, and change no result.
_HINTS = (
    "chunk_indices",
    "chunk_size",
    "cu_seqlens_cpu",
    "disable_recompute",
    "max_num_seqs",
    "safe_gate",
    "use_graph",
)

# Not implemented: the value that asks for nothing, and what to do instead.
_REFUSED = {
    "allow_neg_eigval": (False, "pass 2 * sigmoid(beta) as beta"),
    "cp_context": (None, "chunk_gated_delta_rule takes a process group as `group`"),
    "cu_seqlens": (None, "the prefill takes packed sequences"),
    "gk": (None, "recurrent_kda takes a decay for each key channel"),
    "gv": (None, "no op has a decay for each value channel"),
    "head_first": (False, "pass x.transpose(1, 2), which needs no copy"),
    "return_intermediate_states": (False, "end a call where a state is wanted"),
}


def translate(
    op: str,
    keywords: Keywords,
    g: Tensor,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    state_v_first: bool,
) -> tuple[Tensor | None, Tensor | None, bool]:
    """`A_log`, `dt_bias` and `state_v_first`, as the keywords leave them."""
    check = Checker(op)
    for name, value in keywords.items():
        if name in _TRANSLATED:
            check.flag(name, value)
        elif name in _REFUSED:
            neutral, advice = _REFUSED[name]
            if value is not neutral:
                got = value if isinstance(value, bool) else f"a {type(value).__name__}"
                check.wrong_value(name, f"{neutral}, as it is not implemented ({advice})", got)
        elif name not in _HINTS and name not in _OF_STATES:
            raise TypeError(f"{op}: got an unexpected keyword argument '{name}'")

    if "transpose_state_layout" in keywords:
        if state_v_first is not False:
            check.wrong_value("state_v_first", "left out beside transpose_state_layout", "both")
        state_v_first = keywords["transpose_state_layout"]
    if keywords.get("use_gate_in_kernel") is False:
        A_log = dt_bias = None
    elif "use_gate_in_kernel" in keywords:
        if A_log is None:
            check.wrong_value("A_log", "given with use_gate_in_kernel=True", None)
        if dt_bias is None and isinstance(g, Tensor):
            dt_bias = torch.zeros(math.prod(g.shape[2:]), dtype=g.dtype, device=g.device)
    return A_log, dt_bias, state_v_first


def gates_are_final(keywords: Keywords, A_log: Tensor | None) -> bool:
    """Whether `g` is the log of the decay already, so that a `lower_bound` only describes it."""
    return A_log is None and ("use_gate_in_kernel" in keywords or keywords.get("safe_gate") is True)


def state_to_write(
    op: str,
    keywords: Keywords,
    q: Tensor,
    v: Tensor,
    state: Tensor | None,
    state_indices: Tensor | None,
    state_v_first: bool,
) -> Tensor | None:
    """That library's decode step leaves its `initial_state` alone, and writes new states."""
    if not _returns_a_pair(keywords):
        return state
    check = Checker(op)
    check.flag("output_final_state", keywords.get("output_final_state", False))
    for name, value in (("state", state), ("state_indices", state_indices)):
        if value is not None:
            expected = "None beside initial_state or output_final_state"
            check.wrong_value(name, expected, f"a {type(value).__name__}")
    state = new_states(op, q, v, None, state_v_first)
    return state.zero_() if keywords.get("initial_state") is None else state


def decode_result(keywords: Keywords, o: Tensor, state: Tensor | None) -> Any:
    if not _returns_a_pair(keywords):
        return o
    return o, state if keywords.get("output_final_state") else None


def _returns_a_pair(keywords: Keywords) -> bool:
    return any(name in keywords for name in _OF_STATES)
