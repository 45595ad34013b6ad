"""The arguments of the delta net's ops as back ends get them, in the registered ops' order.

Tensors, all with any strides
    qkv           [T, C]         bf16, fp16 or fp32: H heads of q, H of k, then HV of v
    z, o          [T, HV, V]     the dtype of qkv; value head j reads key head j // (HV // H)
    g, beta       [T, HV]        raw
    conv_weight   [C, 4]         the last tap is the token's own; conv_bias is [C] or None
    A_log, dt_bias  [HV]
    norm_weight   [V]
    conv_state    [rows, C, at least S + 2]   raw inputs, the oldest first
    state         [rows, HV, V, K]            fp32, bf16 or fp16
    state_indices [N] or [N, S], cu_seqlens [N + 1], num_accepted_tokens [N]   int32 or int64
    draft_records [rows, S - 1, H K + HV V + HV]   fp32, or None

The gates, the weights and `conv_state` are each fp32 or the dtype of qkv. K and V are 0 to 256, and
H follows from C = 2 H K + HV V. S is 1 to 8, and 1 for indices of one axis and no records. Any
other size may be 0. The scale is K ** -0.5. Nothing that is written overlaps another argument.

Rows
    The pools may differ in their counts of rows. An index is live if it lies inside them all and is
    not `null_index`. Any other is padding.

Sequences
    Without `cu_seqlens`, sequence n is token n. With it, each bound is clamped to [0, T], and
    sequence n is the tokens from bound n up to bound n + 1, or none if that is smaller. Tokens
    before bound 0, and from bound N on, get zeros in `o`. If bounds decrease, sequences may
    overlap: `o` is then unspecified, but each sequence still writes only its own rows.

    A sequence that is padding gets zeros in `o`, and no row is read or written for it. Its inputs,
    NaN included, have no effect. An empty sequence keeps its rows.

A step
    With a = `num_accepted_tokens[n]`, or 1, sequence n starts from row [n, a - 1] of `state`, and
    from columns a - 1 to a + 1 of row [n, 0] of `conv_state`. It is padding if either of those
    indices is, if a is outside 1 to S, or if it has more than S tokens.

    All arithmetic is fp32. Token t's output comes from its state before any rounding. That state is
    then rounded to the pool's dtype, and stored in row [n, t] unless that index is padding. Stored
    or not, the next token continues from the rounded value, so drafts give the same bits as one
    token at a time.

    Columns 0 to tokens + 1 of the row of `conv_state` get the last two of the three values that
    were read, then the tokens. Its other columns keep their bits.

A step with records
    `state_indices` is [N], and `draft_records` is a third pool. A record is a key k [H, K], writes
    w [HV, V] and decays d [HV]. To replay it is to set `state = d * state + w k^T`, and to round
    that to the pool's dtype. How k and w share their scale is up to the back end that wrote it.

    Sequence n starts from its row of `state`, after replaying its records 0 to a - 2. Token 0
    leaves its state in that row. Token t leaves record t - 1, which replays what it did. Other
    records keep their bits. All else is as above, except that an empty sequence with a > 1 settles:
    it stores the state that it starts from, and in columns 0 to 2 the three values that it read.

A prefill
    `state_indices` is [N]. `cu_seqlens` and the fields after it are a plan's, though the first
    bound may be above 0. A replay treats them as `../calls.py` says. A sequence is padding if its
    index is. Where `has_initial_state` (bool [N], or None for all) is false, it starts from zeros
    and its rows are not read. Its state is rounded once, as it is stored, and its last three raw
    inputs go to columns 0 to 2.

    `checkpoint_offsets` and `checkpoint_indices` are [N], int32 or int64, and come together. If a
    sequence's offset is a multiple of 64 from 64 to its length, and its checkpoint index is live,
    that row of both pools gets what a prefill ending there would leave. The sequence goes on from
    the state before its rounding.
"""

from typing import NamedTuple

from torch import Tensor

from tilewright.ops.gated_delta_rule.tables import CHUNK

TAPS = 4
HISTORY = TAPS - 1  # the earlier inputs that a token's convolution reads
MAX_DRAFTS = 8


class Step(NamedTuple):
    qkv: Tensor
    z: Tensor
    g: Tensor
    beta: Tensor
    conv_weight: Tensor
    conv_bias: Tensor | None
    A_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    conv_state: Tensor
    state: Tensor
    state_indices: Tensor
    o: Tensor
    eps: float
    gate_activation: str
    null_index: int
    cu_seqlens: Tensor | None
    num_accepted_tokens: Tensor | None
    draft_records: Tensor | None

    @property
    def draft_indices(self) -> Tensor:
        """`state_indices` as [N, S]."""
        return self.state_indices if self.state_indices.dim() == 2 else self.state_indices[:, None]

    @property
    def drafts(self) -> int:
        """S."""
        records = self.draft_records
        return self.draft_indices.shape[1] if records is None else records.shape[1] + 1

    @property
    def is_idle(self) -> bool:
        """Whether there is no output to write, and no row can change."""
        tokens, channels = self.qkv.shape
        return not channels or (not tokens and self.draft_records is None)


class Prefill(NamedTuple):
    qkv: Tensor
    z: Tensor
    g: Tensor
    beta: Tensor
    conv_weight: Tensor
    conv_bias: Tensor | None
    A_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    conv_state: Tensor
    state: Tensor
    state_indices: Tensor
    o: Tensor
    eps: float
    gate_activation: str
    null_index: int
    has_initial_state: Tensor | None
    checkpoint_offsets: Tensor | None
    checkpoint_indices: Tensor | None
    cu_seqlens: Tensor
    order: Tensor
    chunk_offsets: Tensor
    chunk_indices: Tensor
    sequence_count: Tensor


class Sizes(NamedTuple):
    heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    rows: int
    """Those that all the pools have."""

    @property
    def scale(self) -> float:
        return (self.key_dim or 1) ** -0.5

    @property
    def record_parts(self) -> list[int]:
        """The widths of a record's key, writes and decays."""
        return [self.heads * self.key_dim, self.value_heads * self.value_dim, self.value_heads]


def sizes_of(call: Step | Prefill) -> Sizes:
    """With K = 0 any H would fit, and it is 1."""
    (value_heads, value_dim), key_dim = call.z.shape[1:], call.state.shape[3]
    heads = (call.qkv.shape[1] - value_heads * value_dim) // (2 * key_dim) if key_dim else 1
    rows = min(call.state.shape[0], call.conv_state.shape[0])
    if isinstance(call, Step) and call.draft_records is not None:
        rows = min(rows, call.draft_records.shape[0])
    return Sizes(heads, value_heads, key_dim, value_dim, rows)


def is_checkpoint(offsets: Tensor, lengths: Tensor) -> Tensor:
    return (offsets > 0) & (offsets <= lengths) & (offsets % CHUNK == 0)
