"""The ops that a rank runs. Their arguments are a rank's own, so they validate nothing.

maps     The map `S -> Phi @ S + P` by which each sequence of a `Chunk` acts on its state. The call
         has no initial state, and its `o` is left alone. The maps go to `final_state`, which is
         contiguous fp32 [N, HV, V + K, K]: the columns of P, then those of Phi.
chain    Takes states through such maps, one after another.
outputs  A prefill of sequences that are already cut to fill the GPU.
"""

from typing import NamedTuple

from torch import Tensor

from tilewright._runtime.dispatch import Op
from tilewright.ops.gated_delta_rule.calls import Chunk


class Chain(NamedTuple):
    """All are fp32, and contiguous in their last two axes. C is V, or V + K to compose maps."""

    maps: Tensor  # [N, steps, HV, V + K, K]
    start: Tensor  # [N, HV, C, K]
    states: Tensor  # [N, steps, HV, C, K], for what each step leaves


class Ops(NamedTuple):
    maps: Op[Chunk]
    chain: Op[Chain]
    outputs: Op[Chunk]
