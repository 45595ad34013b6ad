"""The grouping of a layer's routed tokens by adapter and expert."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tilewright._runtime.backend import Deferred
from tilewright._runtime.checks import Checker
from tilewright._runtime.dispatch import Op
from tilewright.ops.lora.moe import cuda, validate
from tilewright.ops.lora.moe import torch as pytorch
from tilewright.ops.lora.moe.calls import Update
from tilewright.ops.lora.table import Layout

if TYPE_CHECKING:
    from tilewright.ops.lora.moe.triton import launch as triton
else:
    triton = Deferred("tilewright.ops.lora.moe.triton.launch")

PLAN_ARGUMENTS = "int max_loras, int num_experts, int max_tokens, int top_k"
_MAX_COUNT = 1 << 30

UPDATE = Op(
    "lora_moe_plan_update",
    Update,
    f"Tensor ids, Tensor topk_ids, Tensor(a!) table, {PLAN_ARGUMENTS}, Tensor? expert_map, "
    "Tensor? adapter_enabled",
    family="lora",
    backends={"cuda": cuda.update, "triton": triton.update, "torch": pytorch.update},
    may_idle=True,
    validate=validate.update,
    check_indices=validate.update_indices,
)


class MoeLoraPlan:
    """Which adapter and experts each token takes. Update it once per layer, after the router.

    Its memory never moves, so a captured CUDA graph sees later updates. One of another length
    serves the tokens that both have, and the graph's others are padding.

    An `elastic` plan treats every call so, as an elastic `LoraPlan` does. Its update also takes
    ids and experts of different lengths, and serves the tokens that have both.
    """

    _idle: Tensor | None = None  # a bool on the CPU, which only an elastic plan has

    def __init__(
        self,
        max_loras: int,
        num_experts: int,
        max_tokens: int,
        top_k: int,
        device: torch.device | str | int,
        *,
        elastic: bool = False,
    ) -> None:
        check = Checker("MoeLoraPlan")
        self._sizes = max_loras, num_experts, max_tokens, top_k
        self.max_loras, self.num_experts, self.max_tokens, self.top_k = self._sizes
        for name in ("max_loras", "num_experts", "max_tokens", "top_k"):
            check.integer(name, getattr(self, name), min=0, max=_MAX_COUNT)
        groups, pairs = max_loras * num_experts, max_tokens * top_k
        check.integer("max_loras * num_experts", groups, min=0, max=_MAX_COUNT)
        check.integer("max_tokens * top_k", pairs, min=0, max=_MAX_COUNT)
        check.flag("elastic", elastic)
        self._tokens = 0
        with torch.inference_mode(False):  # so that it can be updated in either mode
            self._table = torch.zeros(
                Layout(groups, pairs).length, dtype=torch.int32, device=device
            )
            if elastic:
                self._idle = torch.zeros((), dtype=torch.bool, device="cpu")

    @property
    def idle(self) -> bool:
        """Set it on an elastic plan for a step with no adapter, outside any compiled function.

        `update` and `lora_moe_apply` then do nothing, and a CUDA graph captures neither.
        """
        return bool(self._idle)

    @idle.setter
    def idle(self, idle: bool) -> None:
        check = Checker("MoeLoraPlan")
        check.flag("idle", idle)
        if self._idle is not None:
            self._idle.fill_(idle)
        elif idle:
            check.wrong_value("idle", "False, as the plan is not elastic", idle)

    def update(
        self,
        token_lora_ids: Tensor,
        topk_ids: Tensor,
        *,
        expert_map: Tensor | None = None,
        adapter_enabled: Tensor | None = None,
        backend: str | None = None,
    ) -> None:
        """Take each token's adapter slot [T] and experts [T, top_k]; -1 is padding. Does not sync.

        `expert_map` gives each expert's place in the weights, or -1 if another device has it. The
        tokens of a slot with 0 in `adapter_enabled` are padding. Any back end's update serves the
        op of every back end.
        """
        if self._idle is None:
            validate.same_tokens(UPDATE.name, token_lora_ids, topk_ids)
        ids = token_lora_ids, topk_ids
        call = Update(*ids, self._table, *self._sizes, expert_map, adapter_enabled)
        UPDATE.unless(self._idle, call, backend)
        if self._idle is None:
            self._tokens = topk_ids.shape[0]
