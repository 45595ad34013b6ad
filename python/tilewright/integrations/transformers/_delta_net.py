"""Gated delta net layers, whose prefill and decode rules become ours."""

import inspect
from functools import partial
from typing import Any

from tilewright.integrations._compatibility import Incompatible
from tilewright.integrations.transformers._delta_rule import DeltaRule, require_same_rule
from tilewright.integrations.transformers._packing import STARTS, convolve_apart, sample_indices
from tilewright.integrations.transformers._patch import Patch
from tilewright.integrations.transformers._rebind import rebind, reference

# Each with the number of tokens in its trial.
_RULES = {"torch_chunk_gated_delta_rule": 5, "torch_recurrent_gated_delta_rule": 1}
_CONVOLVE = "causal_conv1d_fn"
_CONVOLVE_WITH_CACHE = "causal_conv1d_forward"  # from transformers 5.25, it calls the former


class DeltaNet(Patch):
    def _prepare(self) -> None:
        rules = {}
        for name, tokens in _RULES.items():
            rule = self.lookup(name)
            require_same_rule(rule, self.original, tokens)
            rules[name] = DeltaRule(rule, self.original, self.backend, self.decline)
        self._forward = rebind(self.original, rules)

        self._packing_obstacle = None
        try:
            self._packed_forward = rebind(self.original, rules | self._convolution_apart())
        except Incompatible as difference:
            self._packing_obstacle = f"its batch is packed and {difference}"

    def forward(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        bounds = kwargs.get("cu_seq_lens_q")
        if bounds is None and STARTS not in kwargs:
            return self._forward(layer, *args, **kwargs)
        if self._packing_obstacle:
            self.decline(self._packing_obstacle)
            return self.original(layer, *args, **kwargs)
        x = args[0] if args else kwargs["hidden_states"]
        if bounds is None:
            kwargs[STARTS] = kwargs[STARTS].to(x.device)
            kwargs["seq_idx"] = kwargs[STARTS].cumsum(1) - 1
        else:
            kwargs["cu_seq_lens_q"] = bounds = bounds.to(x.device)
            kwargs["seq_idx"] = sample_indices(bounds, *x.shape[:2])
        return self._packed_forward(layer, *args, **kwargs)

    def _convolution_apart(self) -> dict[str, Any]:
        apart = {_CONVOLVE: partial(convolve_apart, self.lookup(_CONVOLVE))}
        if _CONVOLVE_WITH_CACHE in inspect.unwrap(self.original).__code__.co_names:
            caller = reference(self.lookup(_CONVOLVE_WITH_CACHE))
            return {_CONVOLVE_WITH_CACHE: rebind(caller, apart)}
        return apart
