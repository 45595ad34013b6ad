"""What the patches of the gated delta net and of Kimi delta attention have in common."""

import inspect
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tilewright import GATED_DELTA_MAX_HEAD_DIM
from tilewright._runtime.checks import HALF_DTYPES
from tilewright.integrations._compatibility import Decline, Incompatible, named_parameters, refuse
from tilewright.integrations._obstacles import GRADIENTS, hooked
from tilewright.integrations._rebind import rebind, redecorate
from tilewright.integrations.transformers import _delta_trial
from tilewright.integrations.transformers._delta_trial import Forward, Helpers
from tilewright.integrations.transformers._patch import Patch

# Takes a layer and a call's arguments by name. Returns the output, or else why we cannot give it,
# and then the cache is as it was.
Body = Callable[[Any, dict[str, Any]], Tensor | str]


class LinearAttention(Patch):
    """transformers' decorators stay, and its `forward` within them gives way to a `Body`."""

    _absorbed: str  # the child whose work our ops do, from its weights
    _trial_sizes: ClassVar[dict[str, int]]

    def _prepare(self) -> None:
        self._plain = inspect.unwrap(self.original)
        self._parameters = named_parameters(self._plain)[1:]
        if self._parameters[:3:2] != ["hidden_states", "attention_mask"]:
            raise Incompatible(f"its forward takes ({', '.join(self._parameters)})")
        in_pytorch, heeded = _delta_trial.helpers_in_pytorch(self.original)
        self._unknown = sorted(self._unfollowed(heeded).difference(self._parameters[:3]))

        twin, new_cache = _delta_trial.small_twin(self.kind, self.config, self._trial_sizes)
        self._absorbed_type = type(getattr(twin, self._absorbed))
        self._forward = self._decorated(self._body(self.backend, {}), self.decline)
        vars(twin).update(self.attributes(twin))
        ours = self._decorated(self._body("torch", in_pytorch), refuse)
        _delta_trial.require_same_layer(twin, new_cache, ours, rebind(self.original, in_pytorch))

    def forward(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        return self._forward(layer, *args, **kwargs)

    @abstractmethod
    def _unfollowed(self, heeded: set[str]) -> set[str]:
        """The keywords that we leave to transformers, given those that its own code heeds."""

    @abstractmethod
    def _body(self, backend: str | None, helpers: Helpers) -> Body:
        """What it needs of transformers' functions, it takes from `helpers` if they are there."""

    def _decorated(self, body: Body, decline: Decline) -> Forward:
        def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
            given = dict(zip(self._parameters, args, strict=False)) | kwargs
            result = self._obstacle(layer, given) or body(layer, given)
            if isinstance(result, Tensor):
                return result
            decline(result)
            return self._plain(layer, *args, **kwargs)

        # We read its weights without calling it, so a device map must be told to fetch them.
        fetching = self.lookup("force_accelerate_hooks")(self._absorbed)(forward)
        return redecorate(self.original, lambda _: fetching)

    def _obstacle(self, layer: nn.Module, given: dict[str, Any]) -> str | None:
        for name in self._unknown:
            if given.get(name) is not None:
                return f"it is given {name}, an argument that we do not know"
        x, absorbed = given.get("hidden_states"), getattr(layer, self._absorbed)
        if not isinstance(x, Tensor):
            return "it is given no hidden_states"
        if torch.is_grad_enabled() and any(t.requires_grad for t in (x, *layer.parameters())):
            return GRADIENTS
        if type(absorbed) is not self._absorbed_type or hooked(absorbed):
            return f"its {self._absorbed} is wrapped or hooked"
        return None


def rule_obstacle(dtype: torch.dtype, *head_dims: int) -> str | None:
    if dtype not in (*HALF_DTYPES, torch.float32):
        return f"it runs in {dtype}"
    if max(head_dims) > GATED_DELTA_MAX_HEAD_DIM:
        return f"it has heads larger than {GATED_DELTA_MAX_HEAD_DIM}"
    return None
