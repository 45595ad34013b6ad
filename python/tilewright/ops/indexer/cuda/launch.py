"""The indexer's prolog on Hopper: plans a call for the kernels in csrc/indexer/cuda."""

import torch
from torch import Tensor

from tilewright._runtime import modes, native
from tilewright._runtime.backend import Declined, Launch, do_nothing, in_vectors, require_hopper
from tilewright._runtime.binding import bind, count_sms
from tilewright.ops.indexer import layout, pages
from tilewright.ops.indexer.calls import Plain, Prolog, head_weight_factor, rope_width
from tilewright.ops.indexer.cuda import schedule

_HEAD_DIM, _ROPE, _MAX_HEADS = 128, 64, 64
_MAX_K, _MAX_TOKENS, _MAX_SLOTS = 1 << 14, 1 << 24, 1 << 30
_FEW_TOKENS = 32
_MAX_CHAINED_RANK = 4096  # of e4m3: a cluster of 8 blocks, with 512 values each
_MOVED_IN_VECTORS = ("x", "q_norm", "cos", "sin", "q")


def pack(w: Plain) -> list[Tensor]:
    require_hopper(w.wk.device)
    require_sizes(w)
    native.load("indexer")
    return layout.pack(w)


def indexer_prolog(call: Prolog) -> Launch[Prolog]:
    require_hopper(call.x.device)
    require_sizes(call)
    layout.require(call.layout)
    tokens, rope = len(call.x), rope_width(call)
    if rope != _ROPE:
        raise Declined(f"it needs RoPE on {_ROPE} values, and got {rope}")
    if tokens > _MAX_TOKENS:
        raise Declined(f"it takes up to {_MAX_TOKENS} tokens, not {tokens}")
    blocks, page = call.k_cache.shape[:2]
    if (rows := max(blocks, page, blocks * page, len(call.cos))) > _MAX_SLOTS:
        raise Declined(f"it takes up to {_MAX_SLOTS} cache slots or positions, not {rows}")
    if tokens == 0:
        return do_nothing
    awkward = [name for name in _MOVED_IN_VECTORS if not _has_aligned_rows(getattr(call, name))]
    return _prepare_with_copies(call, awkward) if awkward else _prepare(call)


def require_sizes(w: Plain | Prolog) -> None:
    (hidden, head_dim), rank, heads = w.wk.shape, len(w.w_qb), w.w_proj.shape[1]
    if head_dim != _HEAD_DIM or not 0 < heads <= _MAX_HEADS:
        needed = f"1 to {_MAX_HEADS} heads of {_HEAD_DIM} values"
        raise Declined(f"it needs {needed}, and got {heads} of {head_dim}")
    for name, k, step in (("hidden size", hidden, 8), ("rank", rank, 16)):
        if k % step or not 0 < k <= _MAX_K:
            needed = f"a multiple of {step} from {step} to {_MAX_K}"
            raise Declined(f"it needs a {name} that is {needed}, and got {k}")


def _prepare(call: Prolog) -> Launch[Prolog]:
    device, (tokens, heads, _) = call.x.device, call.q.shape
    codes, _ = pages.split(call.k_cache, call.k_scale_cache)
    plan = {
        "head_weight_factor": head_weight_factor(heads, _HEAD_DIM),
        "cache_is_aligned": in_vectors([codes[:, :, 0]], 16),
    }
    if _suits_few_token_kernels(call):
        plan["weights_are_final"] = layout.is_copied(call.w_qb)
        return bind("indexer", "few_prolog", call, device, is_ordered=modes.batch_invariant, **plan)
    rank, is_scaled = len(call.w_qb) * call.w_qb.itemsize, call.w_qb.dtype == torch.float8_e4m3fn
    work = schedule.Work(tokens, len(call.wk), rank, heads, is_scaled)
    keys, queries = schedule.choose(work, count_sms(device), invariant=modes.batch_invariant)
    return bind("indexer", "prolog", call, device, keys=keys, queries=queries, **plan)


def _suits_few_token_kernels(call: Prolog) -> bool:
    """In batch-invariant mode they give the bits of the general ones, so either may serve."""
    chains = modes.batch_invariant and call.w_qb.dtype == torch.float8_e4m3fn
    if chains and len(call.w_qb) > _MAX_CHAINED_RANK:
        return False
    return len(call.x) <= _FEW_TOKENS and call.w_qb.itemsize == 1


def _prepare_with_copies(call: Prolog, names: list[str]) -> Launch[Prolog]:
    """Another back end would give a view other bits than its copy."""

    def compact(call: Prolog) -> Prolog:
        order = torch.contiguous_format
        return call._replace(**{n: getattr(call, n).clone(memory_format=order) for n in names})

    run = _prepare(compact(call))

    def launch(call: Prolog) -> None:
        run(copies := compact(call))
        if "q" in names:
            call.q.copy_(copies.q)

    return launch


def _has_aligned_rows(tensor: Tensor) -> bool:
    return in_vectors([tensor], 16 // tensor.itemsize) and tensor.stride(0) > 0
