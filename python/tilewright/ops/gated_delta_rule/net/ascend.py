"""The delta net on an Ascend NPU: PyTorch around the rule's kernels.

It has run on Huawei's CPU simulator only.
"""

from functools import partial

from tilewright._runtime.ascend import Kernels
from tilewright._runtime.backend import Launch, serves_every_call
from tilewright.ops.gated_delta_rule.ascend import advance
from tilewright.ops.gated_delta_rule.net import portable
from tilewright.ops.gated_delta_rule.net.calls import Prefill, Step


def gated_delta_step(call: Step) -> Launch[Step]:
    return serves_every_call(partial(portable.step, advance=_rule(call)))(call)


def gated_delta_prefill(call: Prefill) -> Launch[Prefill]:
    return serves_every_call(partial(portable.prefill, advance=_rule(call)))(call)


def _rule(call: Step | Prefill) -> portable.Advance:
    return partial(advance, Kernels("gated_delta_rule", call.qkv.device))
