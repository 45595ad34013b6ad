"""The grouping of a step's tokens by adapter."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tilewright._runtime.backend import Deferred
from tilewright._runtime.checks import Checker
from tilewright._runtime.dispatch import Op
from tilewright.ops.lora import torch as pytorch
from tilewright.ops.lora import validate
from tilewright.ops.lora.calls import Update
from tilewright.ops.lora.table import Layout

if TYPE_CHECKING:
    from tilewright.ops.lora.triton import launch as triton
else:
    triton = Deferred("tilewright.ops.lora.triton.launch")

UPDATE = Op(
    "lora_plan_update",
    Update,
    "Tensor ids, Tensor(a!) table, int max_loras, int max_tokens",
    family="lora",
    backends={"triton": triton.lora_plan_update, "torch": pytorch.lora_plan_update},
    validate=validate.update,
    check_indices=validate.update_indices,
)


class LoraPlan:
    """Which adapter each token takes. Update it once per step, and pass it to every layer.

    Its memory never moves, so a captured CUDA graph sees later updates. One of another length
    serves the tokens that both have, and the graph's others are padding.

    An `elastic` plan treats every call so: it may have any number of rows up to `max_tokens`. That
    suits an engine that pads a step after routing it, or that traces once and drops the guards, as
    nothing that an update changes is then a Python value.
    """

    _idle: Tensor | None = None  # a bool on the CPU, which only an elastic plan has

    def __init__(
        self,
        max_loras: int,
        max_tokens: int,
        device: torch.device | str | int,
        *,
        elastic: bool = False,
    ) -> None:
        check = Checker("LoraPlan")
        check.integer("max_loras", max_loras, min=0, max=1 << 30)
        check.integer("max_tokens", max_tokens, min=0, max=1 << 30)
        check.flag("elastic", elastic)
        self.max_loras = max_loras
        self.max_tokens = max_tokens
        self._tokens = 0
        length = Layout(max_loras, max_tokens).length
        with torch.inference_mode(False):  # so that it can be updated in either mode
            self._table = torch.zeros(length, dtype=torch.int32, device=device)
            if elastic:  # not idle: a graph that is captured before any update must hold kernels
                self._idle = torch.zeros((), dtype=torch.bool, device="cpu")

    @property
    def idle(self) -> bool:
        return bool(self._idle)

    def update(
        self, token_lora_ids: Tensor, *, idle: bool = False, backend: str | None = None
    ) -> None:
        """Take each token's adapter slot, in any order; -1 is the base model. Does not sync.

        Any back end's update serves the ops of every back end. While an elastic plan is `idle`,
        its ops do nothing, not even check their arguments, and a CUDA graph captures none of them.
        """
        if idle is not False:
            check = Checker(UPDATE.name)
            check.flag("idle", idle)
            if self._idle is None:
                check.wrong_value("idle", "False, as the plan is not elastic", idle)
        if backend == "cuda":  # the CUDA kernels have no sort of their own
            backend = "triton"
        UPDATE(Update(token_lora_ids, self._table, self.max_loras, self.max_tokens), backend)
        self._tokens = token_lora_ids.shape[0]
        if self._idle is not None:
            self._idle.fill_(idle)
