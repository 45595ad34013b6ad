"""GEMM on Hopper: chooses a kernel of csrc/gemm/cuda for a call."""

from functools import partial

import torch

from tilewright._runtime import binding, modes
from tilewright._runtime.backend import (
    Declined,
    DoesNotFit,
    Launch,
    NotPreferred,
    Unavailable,
    do_nothing,
    require_hopper,
)
from tilewright.ops.gemm import dtypes, two_launches
from tilewright.ops.gemm.calls import GemmCall, config_of
from tilewright.ops.gemm.config import GemmConfig
from tilewright.ops.gemm.cuda import library, pinning, tuning
from tilewright.ops.gemm.cuda.candidates import Choice, candidates, invariant_splits
from tilewright.ops.gemm.cuda.gpu import Gpu
from tilewright.ops.gemm.cuda.kernels import simt
from tilewright.ops.gemm.cuda.problem import NAMES, Problem, describe, widens_c
from tilewright.ops.gemm.cuda.shortlist import rows_of_first_launch, shortlist

_MAX_SIZE = 2**31 - 2048  # the kernels count rows and columns in 32 bits, up to a tile past the end


class _NotBuilt(NotPreferred, Unavailable):
    """Only a call that forces this back end waits for nvcc."""


def gemm(call: GemmCall) -> Launch[GemmCall]:
    require_hopper(call.a.device)
    if not call.out.numel():
        return do_nothing
    dtypes.require_no_overflow(call.a, call.b)
    problem, config = describe(call), config_of(call)
    if max(problem[:4]) > _MAX_SIZE:
        raise Declined(f"it takes sizes up to {_MAX_SIZE}, not {max(problem[:4])}")
    gpu = Gpu.of(call.a.device)
    if config is not None and problem.k and pinning.pins_a_kernel(config):
        if problem.has_block_scales:
            raise ValueError("gemm: with block scales, config may only set a split")
        return bind(call, _split(pinning.resolve(config, problem, gpu), config))

    splits = None
    if config is not None and (config.split_k > 1 or config.split_k_mode == "stream_k"):
        whole = candidates(problem, gpu.num_sms, splits=1)
        choices = [_split(c, config) for c in whole if pinning.matches(config, c.kernel)]
    else:
        splits = invariant_splits(problem) if modes.batch_invariant else None
        choices = shortlist(problem, gpu, splits)
    if not choices and problem.has_block_scales and problem.k:
        raise Declined("it takes block scales with e4m3 rows of a and columns of b on 16 bytes")
    if not choices:
        slow = _split(Choice(simt(problem.accumulator), problem), config or GemmConfig())
        raise NotPreferred(
            "no prebuilt tensor-core kernel takes these operands", partial(bind, call, slow)
        )
    prepare = partial(_bind_best_that_fits, call, choices, problem, gpu)
    if splits and (rows := rows_of_first_launch(problem, gpu, splits)) < problem.m:
        prepare = partial(two_launches.bind, call, rows, _rows_of, partial(_bind_part, gpu=gpu))
    try:
        library.prebuilt()
    except Unavailable as reason:
        raise _NotBuilt(str(reason), prepare) from None
    return prepare()


def _rows_of(call: GemmCall, span: slice) -> GemmCall:
    scale = call.scale_a
    return call._replace(
        a=call.a[..., span, :],
        c=None if call.c is None else call.c[..., span, :],
        out=call.out[..., span, :],
        scale_a=scale if scale is None or scale.numel() == 1 else scale[span],
    )


def _bind_part(part: GemmCall, gpu: Gpu) -> Launch[GemmCall]:
    problem = describe(part)
    choices = shortlist(problem, gpu, invariant_splits(problem))
    return _bind_best_that_fits(part, choices, problem, gpu)


def _bind_best_that_fits(
    call: GemmCall, choices: list[Choice], problem: Problem, gpu: Gpu
) -> Launch[GemmCall]:
    """A MIG slice may hold only small clusters."""
    choice = tuning.best(choices, problem, gpu)
    try:
        return bind(call, choice)
    except DoesNotFit:
        if smaller := [other for other in choices if other.cluster < choice.cluster]:
            return _bind_best_that_fits(call, smaller, problem, gpu)
        raise


def bind(call: GemmCall, choice: Choice) -> Launch[GemmCall]:
    """The launch of one choice, which is compiled now if need be."""
    if widens_c(call):
        launch = bind(_with_fp16_c(call), choice)
        return lambda call: launch(_with_fp16_c(call))
    return binding.bind(
        "gemm",
        "gemm",
        call,
        call.a.device,
        choice=choice,
        code=library.code_of(choice.kernel) if choice.problem.k else 0,
        bias_type=None if call.bias is None else NAMES[call.bias.dtype],
    )


def _with_fp16_c(call: GemmCall) -> GemmCall:
    """fp16 holds every value of the 8-bit types."""
    assert call.c is not None
    return call._replace(c=call.c.new_empty(call.c.shape, dtype=torch.float16).copy_(call.c))


def _split(choice: Choice, config: GemmConfig) -> Choice:
    """Stream-K cuts where it likes, and no other run is shorter than a step."""
    if config.split_k_mode == "stream_k":
        return choice._replace(split_mode="stream_k")
    splits = max(1, min(config.split_k, choice.steps))
    return choice._replace(
        splits=splits, split_mode=config.split_k_mode if splits > 1 else "serial"
    )
