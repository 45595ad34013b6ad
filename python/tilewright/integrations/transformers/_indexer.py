"""The lightning indexer, whose scores and selection become one `indexer_topk` in fp8.

Its projections and its cache remain transformers', so any weights serve, and a cache can pass
between the two at any step.
"""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor

import tilewright
from tilewright.integrations._compatibility import (
    Incompatible,
    mentioned_names,
    named_parameters,
)
from tilewright.integrations._obstacles import common_obstacle
from tilewright.integrations.transformers._indexer_masks import Counts, DenseMask, Mask
from tilewright.integrations.transformers._patch import Patch

_PAGE = 64
# Of queries times keys. With fewer, our further launches take the host longer than they save.
_LEAST_SCORES = 1 << 21
_INPUTS = ("hidden_states", "q_resid", "position_embeddings", "attention_mask")
_CACHES = ("past_key_values", "cache")
_TRIAL_CONFIG = {
    "hidden_size": 32,
    "q_lora_rank": 16,
    "index_n_heads": 4,
    "index_topk": 8,
}
_TRIAL_PADDING, _TRIAL_PIECES = (0, 5, 0, 1, 9, 0, 2, 0), (24, 1, 7)
_LEAST_SHARED = 0.85  # of the choices that either makes. fp8 alone leaves about 0.97


class Indexer(Patch):
    """DeepSeek-V3.2's and GLM-5's."""

    def _prepare(self) -> None:
        names = inspect.unwrap(self.original).__code__.co_names
        rotations = [name for name in names if name.startswith("apply_rotary_pos_emb")]
        if len(rotations) != 1:
            raise Incompatible("forward does not call one apply_rotary_pos_emb")
        self._rotate = self.lookup(rotations[0])
        self._mask: type[Mask] = DenseMask if "update_indexer" in names else Counts
        self._parameters = named_parameters(self.original)[1:]
        self._unknown = mentioned_names(self.original) - {*_INPUTS, *_CACHES, "position_ids"}
        self._compare()

    def forward(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self._parameters, args, strict=False)) | kwargs
        if self.backend is None and _count_scores(layer, given) < _LEAST_SCORES:
            return self.original(layer, *args, **kwargs)
        mask = self._mask(self.lookup, layer, given)
        if obstacle := self._obstacle(layer, given) or mask.obstacle():
            self.decline(obstacle)
            return self.original(layer, *args, **kwargs)
        return self._select(layer, given, mask, self.backend)

    def _obstacle(self, layer: Any, given: dict[str, Any]) -> str | None:
        if unknown := [name for name in given if name in self._unknown and given[name] is not None]:
            return f"it is given {unknown[0]}, an argument that we do not know"
        if layer.training:
            return "it is in training mode"
        if given["hidden_states"].dtype not in (torch.bfloat16, torch.float16):
            return "it is not in bf16 or fp16"
        return common_obstacle(given["hidden_states"])

    @torch.no_grad()
    def _select(self, layer: Any, given: dict[str, Any], mask: Mask, backend: str | None) -> Tensor:
        x, rope = given["hidden_states"], layer.qk_rope_head_dim
        q = layer.wq_b(given["q_resid"]).unflatten(-1, (layer.n_heads, layer.head_dim))
        k = layer.k_norm(layer.wk(x))[:, :, None]
        angles = given["position_embeddings"]
        turned = self._rotate(q[..., :rope], k[..., :rope], *angles, unsqueeze_dim=2)
        q = torch.cat([turned[0], q[..., rope:]], dim=-1)
        k = torch.cat([turned[1], k[..., rope:]], dim=-1)
        weights = layer.weights_proj(x.to(layer.weights_proj.weight.dtype))
        keys, is_real = mask.all_keys(k[:, :, 0])
        top_k = min(layer.index_topk, keys.shape[1])
        chosen = _top_k(q.to(x.dtype), weights, keys.to(x.dtype), is_real, top_k, backend)
        return mask.result(chosen, is_real)

    def _compare(self) -> None:
        """A narrow fp16 layer must choose the same keys through a padded prefill and a cache."""
        from transformers import DynamicCache

        config = copy.deepcopy(self.config)
        for name, value in _TRIAL_CONFIG.items():
            setattr(config, name, value)
        twin = self.kind(config, 0).half().eval()
        for weight in twin.k_norm.parameters():
            weight += 0.3 * torch.randn_like(weight)
        rotary = self.lookup(self.kind.__name__.replace("Indexer", "RotaryEmbedding"))(config)
        is_real = torch.arange(sum(_TRIAL_PIECES)) >= torch.tensor(_TRIAL_PADDING)[:, None]
        caches, done = [DynamicCache(config=config) for _ in range(2)], 0
        cache_name = next(name for name in _CACHES if name in self._parameters)
        for count in _TRIAL_PIECES:
            done += count
            x, q_resid = (
                torch.randn(len(is_real), count, size, dtype=torch.float16)
                for size in (config.hidden_size, config.q_lora_rank)
            )
            positions = 37 * torch.arange(done - count, done)[None]
            inputs = (x, q_resid, rotary(x, positions), self._mask.make(is_real[:, :done], count))
            given: dict[str, Any] = dict(zip(_INPUTS, inputs, strict=True))
            given |= {"position_ids": positions} if "position_ids" in self._parameters else {}
            own = given | {cache_name: caches[0]}
            ours = self._select(twin, own, self._mask(self.lookup, twin, own), "torch")
            theirs = self.original(twin, **given, **{cache_name: caches[1]})
            both, either = _count_choices(ours, theirs, is_real[:, :done])
            if both < _LEAST_SHARED * either:
                raise Incompatible(f"only {both / either:.0%} of its choices are ours")


def _count_scores(layer: Any, given: dict[str, Any]) -> int:
    batch, rows, _ = given["hidden_states"].shape
    if (mask := given.get("attention_mask")) is not None:
        keys = mask.shape[-1]
    elif (cache := given.get("past_key_values")) is not None:  # 5.16 has no mask unless it pads
        keys = cache.get_seq_length(layer.layer_idx)
    else:
        keys = rows
    return int(batch * rows * keys)


def _top_k(
    q: Tensor, weights: Tensor, keys: Tensor, is_real: Tensor, top_k: int, backend: str | None
) -> Tensor:
    """The queries, [batch, rows, n, d], are the last tokens of `keys`, [batch, length, d].

    The scores lack transformers' positive factor. Keys that are not real get NaN, the lowest.
    """
    (batch, length, head_dim), pad = keys.shape, torch.nn.functional.pad
    q_codes, q_scales = tilewright.quantize_fp8(q.flatten(0, 2), None, backend=backend)
    head_weights = weights.flatten(0, 1).float() * q_scales.view(-1, q.shape[2])

    padded = pad(keys, (0, 0, 0, -length % _PAGE)).flatten(0, 1)
    codes, scales = tilewright.quantize_fp8(padded, None, backend=backend)
    scales = scales.view(batch, -1).where(pad(is_real, (0, -length % _PAGE)), torch.nan)
    parts = (codes.view(-1, _PAGE * head_dim), scales.view(-1, _PAGE))
    pages = torch.cat([part.view(torch.uint8) for part in parts], 1).unflatten(1, (_PAGE, -1))
    table = torch.arange(len(pages), dtype=torch.int32, device=q.device).view(batch, -1)

    queries = q_codes.view(-1, *q.shape[2:]), None, head_weights
    paging = table, table.new_full((batch,), length), None
    chosen = tilewright.indexer_topk(*queries, pages, None, *paging, top_k, backend=backend)
    return chosen.view(batch, -1, top_k)


def _count_choices(ours: Tensor, theirs: Tensor, is_real: Tensor) -> tuple[int, int]:
    """Those that both make, and those that either does, among the keys that real queries see."""
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        expected = f"{ours.dtype} {list(ours.shape)}"
        raise Incompatible(f"its result is {theirs.dtype} {list(theirs.shape)}, not {expected}")
    rows, places = ours.shape[1], torch.arange(is_real.shape[1])
    counts = DenseMask.make(is_real, rows) & is_real[:, -rows:, None]
    one, other = ((chosen[..., None] == places).any(2) & counts for chosen in (ours, theirs))
    return int((one & other).sum()), int((one | other).sum())
