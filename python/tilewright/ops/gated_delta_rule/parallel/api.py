"""Gives the ops of calls.py their back ends."""

from functools import partial

from tilewright._runtime.dispatch import Op
from tilewright.ops.gated_delta_rule.calls import Chunk
from tilewright.ops.gated_delta_rule.parallel import cuda, portable
from tilewright.ops.gated_delta_rule.parallel.calls import Chain, Ops


def ops_over(prefill: Op[Chunk], schema: str) -> Ops:
    op = partial(Op, family="gated_delta_rule", validate=lambda *_: None)
    twice = {name: partial(portable.maps, each) for name, each in prefill.backends.items()}
    return Ops(
        op("gated_delta_maps", Chunk, schema, backends={**twice, "cuda": cuda.maps}),
        op(
            "gated_delta_chain",
            Chain,
            "Tensor maps, Tensor start, Tensor(a!) states",
            backends={"cuda": cuda.chain, "torch": lambda _: portable.chain},
        ),
        op(
            "gated_delta_pieces", Chunk, schema, backends={**prefill.backends, "cuda": cuda.outputs}
        ),
    )
