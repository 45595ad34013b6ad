"""One layer's work on a batch: a step for some requests, and a prefill for the rest."""

from typing import Any, NamedTuple

from torch import Tensor

from tilewright import GatedDeltaPlan, gated_delta_prefill, gated_delta_step

NULL_ROW = 0  # of the pools: vLLM's padding


class Steps(NamedTuple):
    """The requests that decode. They lie among the tokens before `end`."""

    end: int
    rows: Tensor
    bounds: Tensor | None
    accepted: Tensor | None


class Prompts(NamedTuple):
    """The requests that prefill. They lie among the tokens from `start` on."""

    start: int
    rows: Tensor
    plan: GatedDeltaPlan
    resumes: Tensor
    checkpoint_offsets: Tensor | None
    checkpoint_rows: Tensor | None


def run(
    steps: Steps | None,
    prompts: Prompts | None,
    inputs: tuple[Tensor, ...],
    tensors: tuple[Tensor, ...],
    out: Tensor,
    options: dict[str, Any],
) -> None:
    """`inputs` are qkv, z, g and beta, and `tensors` the weights and pools. Padding gets zeros.

    Where steps and prompts take turns, each op has the other's requests as padding.
    """
    end = 0
    if steps:
        end = steps.end
        *some, some_out = _tokens((*inputs, out), 0, end)
        gated_delta_step(
            *(*some, *tensors, steps.rows),
            cu_seqlens=steps.bounds,
            num_accepted_tokens=steps.accepted,
            out=some_out,
            **options,
        )
    if prompts:
        start, stop = prompts.start, prompts.start + prompts.plan.tokens
        shared = out[start:end].clone() if start < end else None
        *some, some_out = _tokens((*inputs, out), start, stop)
        gated_delta_prefill(
            *(*some, *tensors, prompts.rows),
            plan=prompts.plan,
            has_initial_state=prompts.resumes,
            checkpoint_offsets=prompts.checkpoint_offsets,
            checkpoint_indices=prompts.checkpoint_rows,
            out=some_out,
            **options,
        )
        if shared is not None:
            out[start:end].add_(shared)
        end = stop
    if end < out.shape[0]:
        out[end:].zero_()


def _tokens(tensors: tuple[Tensor, ...], start: int, end: int) -> tuple[Tensor, ...]:
    if end - start == tensors[0].shape[0]:
        return tensors
    return tuple(tensor[start:end] for tensor in tensors)
