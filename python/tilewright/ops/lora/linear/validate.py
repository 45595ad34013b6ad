"""What `lora_linear` accepts."""

from tilewright._runtime.checks import Checker
from tilewright.ops.lora import checks, validate
from tilewright.ops.lora.linear.calls import Linear, apply_of


def linear(check: Checker, call: Linear) -> None:
    operands(check, call)
    columns, dtype = call.weight.shape[0], call.x.dtype
    validate.adapters(check, apply_of(call))
    if (widths := sum(b.shape[-2] for b in call.b)) != columns:
        check.wrong_value("weight", f"{widths} rows long, the sum of the widths of b", columns)
    if call.bias is not None:
        check.tensor("bias", call.bias, [columns], [dtype])
    check.tensor("out", call.out, [call.tokens, columns], [dtype], written=True)


def operands(check: Checker, call: Linear) -> None:
    check.tensor("x", call.x, ["T", "K"], checks.DTYPES)
    check.tensor("weight", call.weight, ["N", call.x.shape[1]], [call.x.dtype])
