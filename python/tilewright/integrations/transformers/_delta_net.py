"""Gated delta net layers: transformers' projections, with one op of ours between them."""

import inspect
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright import GATED_DELTA_MAX_HEAD_DIM
from tilewright._runtime.checks import HALF_DTYPES
from tilewright.integrations._compatibility import Decline, Incompatible, named_parameters, refuse
from tilewright.integrations._obstacles import GRADIENTS, common_obstacle, hooked
from tilewright.integrations._rebind import redecorate
from tilewright.integrations.transformers import _delta_trial
from tilewright.integrations.transformers._delta_core import TAPS, Core, Projections
from tilewright.integrations.transformers._delta_memory import Memory
from tilewright.integrations.transformers._packing import BOUNDS, STARTS
from tilewright.integrations.transformers._patch import Patch


class DeltaNet(Patch):
    """transformers' decorators stay, and its `forward` within them gives way to `_fused`."""

    def _prepare(self) -> None:
        self._plain = inspect.unwrap(self.original)
        self._parameters = named_parameters(self._plain)[1:]
        if self._parameters[:3:2] != ["hidden_states", "attention_mask"]:
            raise Incompatible(f"its forward takes ({', '.join(self._parameters)})")
        self._mask = self.lookup("apply_mask_to_padding_states")
        theirs, heeded = _delta_trial.in_pytorch(self.original)
        self._unknown = sorted(heeded.difference(self._parameters[:3], [BOUNDS]))

        twin, new_cache = _delta_trial.small_twin(self.kind, self.config)
        self._norm_type = type(twin.norm)
        self._forward = self._decorated(self.backend, self.decline)
        _delta_trial.require_same_layer(twin, new_cache, self._decorated("torch", refuse), theirs)

    def forward(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        return self._forward(layer, *args, **kwargs)

    @abstractmethod
    def _project(self, layer: Any, x: Tensor) -> Projections: ...

    def _decorated(self, backend: str | None, decline: Decline) -> Callable[..., Any]:
        def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
            given = dict(zip(self._parameters, args, strict=False)) | kwargs
            result = self._fused(layer, given, backend)
            if isinstance(result, Tensor):
                return result
            decline(result)
            return self._plain(layer, *args, **kwargs)

        # We read the norm's weight without calling it, so a device map must be told to fetch it.
        fetching_norm = self.lookup("force_accelerate_hooks")("norm")(forward)
        return redecorate(self.original, lambda _: fetching_norm)

    def _fused(self, layer: Any, given: dict[str, Any], backend: str | None) -> Tensor | str:
        """The layer's output, or else why we cannot give it. Then the cache is as it was."""
        x, cache, mask = (given.get(name) for name in self._parameters[:3])
        bounds, starts = given.get(BOUNDS), given.get(STARTS)
        is_packed = bounds is not None or starts is not None
        for name in self._unknown:  # `seq_idx` only repeats the bounds
            if given.get(name) is not None and not (name == "seq_idx" and is_packed):
                return f"it is given {name}, an argument that we do not know"
        if not isinstance(x, Tensor):
            return "it is given no hidden_states"
        memory = Memory(cache, layer.layer_idx)
        if obstacle := self._layer_obstacle(layer, x) or memory.obstacle(len(x), is_packed):
            return obstacle

        inputs = self._project(layer, self._mask(x, mask))
        core = Core(layer, inputs.qkv.dtype, backend)
        if obstacle := _dtype_obstacle(inputs) or common_obstacle(
            *inputs, *core.weights, *memory.tensors
        ):
            return obstacle
        if is_packed:
            return layer.out_proj(core.run_packed(inputs, memory, bounds, starts))
        return layer.out_proj(core.run(inputs, memory))

    def _layer_obstacle(self, layer: Any, x: Tensor) -> str | None:
        if torch.is_grad_enabled() and any(t.requires_grad for t in (x, *layer.parameters())):
            return GRADIENTS
        if type(layer.norm) is not self._norm_type or hooked(layer.norm):
            return "its norm is wrapped or hooked"
        if max(layer.head_k_dim, layer.head_v_dim) > GATED_DELTA_MAX_HEAD_DIM:
            return f"it has heads larger than {GATED_DELTA_MAX_HEAD_DIM}"
        if layer.conv_kernel_size != TAPS or layer.activation not in ("silu", "swish"):
            return f"its convolution has {layer.conv_kernel_size} taps and {layer.activation}"
        if layer.norm.activation not in ("silu", "sigmoid"):
            return f"its norm is gated by {layer.norm.activation}"
        return None


class SplitDeltaNet(DeltaNet):
    """Qwen3.5's and Qwen3.5-MoE's, with a projection for each input."""

    def _project(self, layer: Any, x: Tensor) -> Projections:
        qkv, z = layer.in_proj_qkv(x), layer.in_proj_z(x).unflatten(2, (-1, layer.head_v_dim))
        return Projections(qkv, z, beta=layer.in_proj_b(x), g=layer.in_proj_a(x))


class InterleavedDeltaNet(DeltaNet):
    """Qwen3-Next's, whose two projections are in the order of the key heads."""

    def _project(self, layer: Any, x: Tensor) -> Projections:
        projected = layer.in_proj_qkvz(x), layer.in_proj_ba(x)
        *qkv, z, beta, g = layer.fix_query_key_value_ordering(*projected)
        return Projections(torch.cat([heads.flatten(2) for heads in qkv], dim=2), z, g, beta)


def _dtype_obstacle(inputs: Projections) -> str | None:
    dtype = inputs.qkv.dtype
    if dtype not in (*HALF_DTYPES, torch.float32):
        return f"it runs in {dtype}"
    if inputs.z.dtype != dtype or not {inputs.g.dtype, inputs.beta.dtype} <= {dtype, torch.float32}:
        return "it mixes dtypes"
    return None
