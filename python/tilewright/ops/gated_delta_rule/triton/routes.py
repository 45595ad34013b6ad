"""What a prefill that serves a prefix cache knows of each sequence, beside its own row.

A route is three int64 values: whether the sequence resumes from its row, or else starts from zeros;
the tokens before its checkpoint, a whole number of chunks, or 0 for none; and the checkpoint's row.
The kernels that read a route trust it.
"""

import triton
import triton.language as tl

ROUTE_SIZE = tl.constexpr(3)


@triton.jit
def store_route(routes, sequence, resumes, offset, checkpoint):
    route = routes + ROUTE_SIZE * sequence
    tl.store(route, resumes.to(tl.int64))
    tl.store(route + 1, offset)
    tl.store(route + 2, checkpoint)


@triton.jit
def load_route(routes, sequence):
    route = routes + ROUTE_SIZE * sequence
    return tl.load(route) != 0, tl.load(route + 1), tl.load(route + 2)
