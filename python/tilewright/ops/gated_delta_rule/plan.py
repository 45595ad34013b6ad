"""The cutting of a step's packed sequences into chunks."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tilewright._runtime.backend import is_capturing
from tilewright._runtime.checks import Checker
from tilewright.ops.gated_delta_rule.tables import Tables, max_chunks, tables_of

_MAX_COUNT = 1 << 30
_TABLES = ("tables", "host_tables")

# A prefill's fields from `cu_seqlens` to `sequence_count`.
Packing = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


class GatedDeltaPlan:
    """Where each sequence and chunk starts. Update it once per step, and pass it to every layer.

    `tables` is on the device, and `host_tables` is its copy on the host. The device's memory never
    moves, so a captured CUDA graph sees later updates. It serves the tokens and sequences that both
    it and the update have, and its others are padding.
    """

    tokens: int
    tables: Tables
    host_tables: Tables
    sequence_count: Tensor  # int32 [1] on the device, for a replay to read

    def __init__(
        self, max_sequences: int, max_tokens: int, device: torch.device | str | int
    ) -> None:
        check = Checker("GatedDeltaPlan")
        check.integer("max_sequences", max_sequences, min=0, max=_MAX_COUNT)
        check.integer("max_tokens", max_tokens, min=0, max=_MAX_COUNT)
        self.max_sequences = max_sequences
        self.max_tokens = max_tokens
        self._lengths = _lengths(max_tokens, max_sequences)
        with torch.inference_mode(False):  # so that it can be updated in either mode
            self._memory = torch.zeros(sum(self._lengths), dtype=torch.int32, device=device)
        self.sequence_count = self._memory[-1:]
        self.update([0])

    @classmethod
    def build(
        cls, cu_seqlens_host: Sequence[int], device: torch.device | str | int
    ) -> "GatedDeltaPlan":
        """A plan that is just large enough for these bounds, updated with them."""
        _check_bounds(Checker("GatedDeltaPlan.build"), cu_seqlens_host)
        plan = cls(len(cu_seqlens_host) - 1, cu_seqlens_host[-1], device)
        plan.update(cu_seqlens_host)
        return plan

    def update(self, cu_seqlens_host: Sequence[int]) -> None:
        """Take the bounds of the sequences, from 0 to the token count.

        It queues one copy on the current stream and does not sync. A CUDA graph cannot capture it.
        """
        check = Checker("GatedDeltaPlan.update")
        if is_capturing(self._memory):
            check.wrong_value("the call", "outside the capture of a CUDA graph", "one inside it")
        _check_bounds(check, cu_seqlens_host)
        tokens, sequences = cu_seqlens_host[-1], len(cu_seqlens_host) - 1
        check.integer("the number of sequences", sequences, min=0, max=self.max_sequences)
        check.integer("the number of tokens", tokens, min=0, max=self.max_tokens)

        # Tables are filled to their ends, as if with empty sequences: a replay may read that far.
        bounds = torch.full([self.max_sequences + 1], tokens, dtype=torch.int32, device="cpu")
        bounds[: sequences + 1] = bounds.new_tensor(cu_seqlens_host)
        tables = tables_of(bounds, self.max_tokens)
        host = torch.cat([*map(Tensor.flatten, tables), bounds.new_tensor([sequences])])
        if self._memory.is_cuda:  # a new buffer each time: the last copy may not have run yet
            host = host.pin_memory()
        self._memory.copy_(host, non_blocking=True)
        self.tokens = tokens
        self.tables = self._tables_in(self._memory, sequences)
        self.host_tables = self._tables_in(host, sequences)

    def __getstate__(self) -> dict[str, Any]:
        """With bare tuples, so that a pickle names no private class."""
        return vars(self) | {name: tuple(vars(self)[name]) for name in _TABLES}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, **{name: Tables(*state[name]) for name in _TABLES})

    def _tables_in(self, memory: Tensor, sequences: int) -> Tables:
        """Each starts at the same place after every update."""
        pairs = zip(memory.split(self._lengths), _lengths(self.tokens, sequences), strict=True)
        bounds, order, offsets, indices, _ = (table[:length] for table, length in pairs)
        return Tables(bounds, order, offsets, indices.view(-1, 2))


def packing_of(op: str, plan: object, name: str, tokens: int | None) -> Packing:
    """`tokens` are those of the argument `name`, or None if validation will refuse that."""
    if not isinstance(plan, GatedDeltaPlan):
        Checker(op).wrong_type("plan", "a GatedDeltaPlan", type(plan).__name__)
    if tokens is not None and tokens != plan.tokens:
        expected = f"{plan.tokens}, as in the plan's last update"
        Checker(op).wrong_value(f"the tokens of {name}", expected, tokens)
    return *plan.tables, plan.sequence_count


def _lengths(tokens: int, sequences: int) -> list[int]:
    """Those of the tables, and of the count of sequences."""
    return [sequences + 1, sequences, sequences + 1, 2 * max_chunks(tokens, sequences), 1]


def _check_bounds(check: Checker, bounds: Sequence[int]) -> None:
    name = "cu_seqlens_host"
    if not isinstance(bounds, list | tuple):
        check.wrong_type(name, "a list or tuple of ints", type(bounds).__name__)
    if not bounds:
        check.wrong_value(name, "at least one bound", bounds)
    check.integer(f"{name}[0]", bounds[0], min=0)
    if bounds[0]:
        check.wrong_value(f"{name}[0]", "0", bounds[0])
    for place, (last, bound) in enumerate(pairwise(bounds), start=1):
        if type(bound) is not int or bound < last:
            check.integer(f"{name}[{place}]", bound, min=last)
