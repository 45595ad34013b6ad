"""The delta net in PyTorch, for any device."""

from functools import partial

from tilewright._runtime.backend import serves_every_call
from tilewright.ops.gated_delta_rule.net import portable
from tilewright.ops.gated_delta_rule.torch import advance

gated_delta_step = serves_every_call(portable.step)
gated_delta_prefill = serves_every_call(partial(portable.prefill, advance=advance))
