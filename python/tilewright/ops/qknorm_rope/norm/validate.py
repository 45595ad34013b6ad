"""What `rms_norm` accepts."""

from torch import Tensor

from tilewright._runtime.checks import HALF_DTYPES, Checker
from tilewright.ops.qknorm_rope.norm.calls import NormCall


def rms_norm(check: Checker, call: NormCall) -> None:
    rows(check, call.x)
    shape, dtypes = call.x.shape, [call.x.dtype]
    check.tensor("weight", call.weight, shape[1:], dtypes)
    if call.residual is not None:
        check.tensor("residual", call.residual, shape, dtypes, written=True)
    check.tensor("out", call.out, shape, dtypes, written=True, may_be="x")
    check.epsilon("eps", call.eps)
    check.number("weight_offset", call.weight_offset)


def rows(check: Checker, x: Tensor) -> None:
    check.tensor("x", x, ["T", "H"], HALF_DTYPES)
