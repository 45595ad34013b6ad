"""Whether the adapters go into the GEMM, in which tiles, and which LoRA kernels run around it.

csrc/lora/cuda/linear/ has the two ways: `add.cuh` for few tokens, and `expand.cuh` for many.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from tilewright.ops.gemm.cuda import tuning
from tilewright.ops.gemm.cuda.candidates import Choice
from tilewright.ops.gemm.cuda.gpu import Gpu
from tilewright.ops.gemm.cuda.problem import Problem
from tilewright.ops.gemm.cuda.shortlist import shortlist
from tilewright.ops.lora.cuda import config
from tilewright.ops.lora.cuda.clusters import power_of_two_below
from tilewright.ops.lora.cuda.launch import KernelLaunch, launch_of
from tilewright.ops.lora.table import SPREAD_RUN, SPREAD_SLOTS

_MAX_TOKENS_TO_ADD, _MAX_RANK_TO_ADD = 64, 64
# Of the weights' bytes. The decode kernel gets only a small share of memory beside the GEMM.
_MAX_SHARE_OF_ADAPTERS, _MAX_SHARE_OF_B = 0.4, 0.1
_MAX_LEADING_CLUSTER, _MAX_LEADING_BLOCKS = 8, 32  # of a tile

_MIN_TOKENS_TO_EXPAND = 768
_MAX_ADAPTERS_OF_A_RUN = 2.5  # on average: their steps then cost as much as reading y again


class Fused(NamedTuple):
    op: str  # of the binding
    ahead: Sequence[KernelLaunch]
    choice: Choice
    expands: Sequence[KernelLaunch] = ()  # which follow the GEMM, for a plan of `unfused_spread`
    unfused_spread: int = 0
    first_columns: int = 0  # of y, that the GEMM's first wave takes


def choose(work: config.Work, problem: Problem, gpu: Gpu) -> Fused | None:
    """None if `gemm` and `lora_apply` are faster."""
    if _is_light(work, problem):
        fuse, fits = _adding, _fits_beside_decode
    elif work.tokens >= _MIN_TOKENS_TO_EXPAND and work.adapters <= SPREAD_SLOTS:
        fuse, fits = _expanding, _can_expand
    else:
        return None
    choices = shortlist(problem, gpu, fits=fits)
    return fuse(work, tuning.fastest(choices, gpu), gpu.num_sms) if choices else None


def _is_light(work: config.Work, problem: Problem) -> bool:
    """Whether the decode kernel would end before the GEMM does."""
    share = min(work.tokens, work.adapters) / (2 * problem.n * problem.k)
    return (
        work.tokens <= _MAX_TOKENS_TO_ADD
        and work.rank <= _MAX_RANK_TO_ADD
        and share * (work.a_bytes + work.b_bytes) <= _MAX_SHARE_OF_ADAPTERS
        and share * work.b_bytes <= _MAX_SHARE_OF_B
    )


def _fits_beside_decode(choice: Choice, num_sms: int) -> bool:
    """An SM has room for one small block, and a large cluster waits long for its SMs."""
    if choice.problem.is_transposed or choice.tiling.rows > 64 or choice.tiling.columns > 128:
        return False
    if choice.kernel.schedule == "persistent":
        return choice.cluster <= 2
    return prod(choice.tiling.clusters(choice.problem)) * choice.splits <= num_sms


def _can_expand(choice: Choice, num_sms: int) -> bool:
    is_upright = choice.kernel.schedule == "persistent" and not choice.problem.is_transposed
    return is_upright and choice.tiling.rows <= 128


def _adding(work: config.Work, choice: Choice, num_sms: int) -> Fused:
    """Two blocks of the decode kernel on one SM hold up the GEMM's, so it takes half of the SMs.

    It takes them all only for a large B.
    """
    room = num_sms if work.b_bytes >= 2 * work.a_bytes else num_sms // 2
    share = power_of_two_below(room // min(work.tokens, work.adapters))
    share = min(max(share, 2), _MAX_LEADING_BLOCKS)
    cluster = min(share, _MAX_LEADING_CLUSTER)
    step = config.Decode(
        config.NEVER_DENSE,
        config.SumOrder(),
        cluster,
        0,
        share,
        share,
        prefetches=True,
        balances=True,
    )
    leading = launch_of(step, work, vectorised=True)._replace(variant="decode_leading")
    columns = min(choice.problem.n, num_sms * choice.tiling.columns)
    return Fused("linear_add", [leading], choice, first_columns=columns)


def _expanding(work: config.Work, choice: Choice, num_sms: int) -> Fused:
    runs = -(-work.tokens // SPREAD_RUN)
    spread = int(_MAX_ADAPTERS_OF_A_RUN * runs) + 1
    shrinks = _alone(work._replace(columns=0), num_sms, 0)
    if work.adapters <= _MAX_ADAPTERS_OF_A_RUN:
        return Fused("linear_expand", shrinks, choice, unfused_spread=config.UNLIMITED)
    return Fused(
        "linear_expand", shrinks, choice, _alone(work._replace(k=None), num_sms, spread), spread
    )


def _alone(work: config.Work, num_sms: int, spread: int) -> list[KernelLaunch]:
    """A shrink or an expand, for plans of at least `spread`."""
    device = config.Device(num_sms)
    steps = config.choose(work, device, vectorised=True, batch_invariant=False, spread=spread)
    return [
        launch_of(step, work, vectorised=True)
        for step in steps
        if work.columns or not isinstance(step, config.PrefillExpand)
    ]
