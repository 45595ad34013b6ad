"""The top-k's second kernel: the exact selection, one program for each row of radix keys.

A row is read twice. The first pass folds it into SHORTLIST maxima. At least `top_k` keys reach the
`top_k`-th best of those, so that is a floor for the result. The second pass marks the keys that
reach the floor with a bit each, so that listing them takes a scan of only one word in 32. They
nearly always fit in registers, where the cut is found bit by bit. When they do not, as with
thousands of ties, each bit of the cut takes a pass over the row instead.

Keys stay in the order of their positions throughout, so nothing is sorted.
"""

import triton
import triton.language as tl

from tilewright._runtime.triton_support import aligned, kernel
from tilewright.ops.indexer.topk.triton.score import NO_KEY

MARKS_IN_WORD = tl.constexpr(32)
_SHORT_RUN = tl.constexpr(1024)  # for scans and scattered stores, which take many registers
_STAGES = tl.constexpr(4)


@kernel
def select_keys(
    radix_keys,
    owners,
    marks,
    shortlists,
    indices,
    table,
    first_row: tl.int32,
    top_k: tl.int32,
    radix_keys_row: tl.int64,
    indices_token: tl.int64,
    indices_column: tl.int64,
    table_sequence: tl.int64,
    table_page: tl.int64,
    page: tl.int32,
    SHORTLIST: tl.constexpr,
):
    """Fill the rows of `indices` from `first_row` on: with slots, if there is a `table`."""
    own = tl.program_id(0).to(tl.int64)
    row, length = aligned(radix_keys + own * radix_keys_row, True), tl.load(owners + 2 * own)
    own_marks = marks + own * (radix_keys_row // MARKS_IN_WORD)
    shortlist = aligned(shortlists + own * SHORTLIST, True)
    result = indices + (first_row + own) * indices_token
    lane = tl.arange(0, SHORTLIST)

    listed, position = length, lane
    if length > SHORTLIST:
        # A floor that a few more keys reach is found some steps sooner.
        floor = _cut_in_registers(_fold(row, length, SHORTLIST), top_k, top_k // 16)
        _mark_keys(row, length, floor, own_marks, SHORTLIST)
        tl.debug_barrier()  # threads read what others marked
        listed = _list_marked(own_marks, length, shortlist, SHORTLIST)
        tl.debug_barrier()  # and what others listed
        position = tl.load(shortlist + lane)

    if listed <= SHORTLIST:
        radix_key = tl.load(row + position, lane < listed, NO_KEY)
        cut = _cut_in_registers(radix_key, top_k, 0)
        ties = top_k - _count(radix_key > cut)
        written, _ = _write_chosen(radix_key, position, cut, ties, result, indices_column)
    else:
        written = _select_in_memory(row, length, top_k, result, indices_column, SHORTLIST)

    if table is not None:
        tl.debug_barrier()  # threads read the positions that others wrote
        pages = table + tl.load(owners + 2 * own + 1).to(tl.int64) * table_sequence
        _turn_into_slots(result, indices_column, written, pages, table_page, page)
    for start in range(written, top_k, _SHORT_RUN):
        column = start + tl.arange(0, _SHORT_RUN)
        tl.store(result + column.to(tl.int64) * indices_column, -1, column < top_k)


@triton.jit
def _turn_into_slots(result, column_stride, count, pages, page_stride, page):
    for start in range(0, count, _SHORT_RUN):
        column = start + tl.arange(0, _SHORT_RUN)
        places = result + column.to(tl.int64) * column_stride
        position = tl.load(places, column < count, 0)
        block = tl.load(pages + (position // page).to(tl.int64) * page_stride).to(tl.int32)
        tl.debug_barrier()  # in case several threads hold one place
        tl.store(places, block * page + position % page, column < count)


@triton.jit
def _count(flags):
    return tl.sum(flags.to(tl.int32))


@triton.jit
def _load_run(row, start, length, RUN: tl.constexpr):
    """RUN radix keys and their positions. Rows are padded, so the load takes whole vectors."""
    position = tl.multiple_of(start, RUN) + tl.arange(0, RUN)
    radix_key = tl.load(row + position, position < tl.cdiv(length, 4) * 4)
    return tl.where(position < length, radix_key, NO_KEY), position


@triton.jit
def _fold(row, length, RUN: tl.constexpr):
    """The maxima of keys RUN apart. Neighbours, which often score alike, do not hide each other."""
    maxima = tl.full([RUN], NO_KEY, tl.int32)
    for start in tl.range(0, length, RUN, num_stages=_STAGES):
        radix_key, _ = _load_run(row, start, length, RUN)
        maxima = tl.maximum(maxima, radix_key)
    return maxima


@triton.jit
def _cut_in_registers(radix_key, top_k, slack):
    """A radix key that from `top_k` to `top_k + slack` keys reach, or else the `top_k`-th best.

    With fewer keys than `top_k`, it is below every key and above NO_KEY.
    """
    cut, bit = tl.cast(NO_KEY, tl.int32), tl.cast(31, tl.int32)
    reached = _count(radix_key > NO_KEY)
    while (bit >= 0) & (reached - top_k > slack):
        trial = cut ^ (1 << bit)  # the first flips the sign
        count = _count(radix_key >= trial)
        cut, reached = (
            tl.where(count >= top_k, trial, cut),
            tl.where(count >= top_k, count, reached),
        )
        bit -= 1
    return tl.maximum(cut, NO_KEY + 1)


@triton.jit
def _mark_keys(row, length, floor, marks, RUN: tl.constexpr):
    """Store a bit for each key, set if it reaches `floor`."""
    bit = (1 << tl.arange(0, MARKS_IN_WORD))[None, :]
    for start in tl.range(0, length, RUN, num_stages=_STAGES):
        radix_key, _ = _load_run(row, start, length, RUN)
        reaches = (radix_key >= floor).reshape(RUN // MARKS_IN_WORD, MARKS_IN_WORD)
        word = start // MARKS_IN_WORD + tl.arange(0, RUN // MARKS_IN_WORD)
        tl.store(marks + word, tl.sum(tl.where(reaches, bit, 0), 1), word * MARKS_IN_WORD < length)


@triton.jit
def _list_marked(marks, length, shortlist, SHORTLIST: tl.constexpr):
    """Count the marked keys, and store their positions for as long as they fit."""
    listed, words = 0, tl.cdiv(length, MARKS_IN_WORD)
    for start in range(0, words, _SHORT_RUN):
        word = start + tl.arange(0, _SHORT_RUN)
        bits = tl.load(marks + word, word < words, 0)
        counts = _set_bits(bits)
        place = listed + tl.cumsum(counts, 0) - counts
        listed += tl.sum(counts)
        for taken in range(tl.where(listed <= SHORTLIST, tl.max(counts), 0)):
            position = word * MARKS_IN_WORD + _set_bits(~bits & (bits - 1))
            tl.store(shortlist + place + taken, position, bits != 0)
            bits &= bits - 1
    return listed


@triton.jit
def _set_bits(words):
    """How many bits of each word are set: summed in twos, in fours, in bytes, then in all."""
    words = words.to(tl.uint32, bitcast=True)
    words -= (words >> 1) & 0x55555555
    words = (words & 0x33333333) + ((words >> 2) & 0x33333333)
    words = (words + (words >> 4)) & 0x0F0F0F0F
    return ((words * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _write_chosen(radix_key, position, cut, ties, result, column_stride):
    """Write the keys above `cut` and the first `ties` at it. Returns their count and ties left."""
    above, tied = radix_key > cut, radix_key == cut
    both = above.to(tl.int32) + (tied.to(tl.int32) << 16)  # two counts in one scan
    running, total = tl.cumsum(both, 0), tl.sum(both)
    place = (running & 0xFFFF) + tl.minimum(running >> 16, ties) - 1
    chosen = above | (tied & (running >> 16 <= ties))
    tl.store(result + place.to(tl.int64) * column_stride, position, chosen)
    taken = tl.minimum(total >> 16, ties)
    return (total & 0xFFFF) + taken, ties - taken


@triton.jit
def _count_in_memory(row, length, min_key, RUN: tl.constexpr):
    counts = tl.zeros([RUN], tl.int32)
    for start in tl.range(0, length, RUN, num_stages=_STAGES):
        radix_key, _ = _load_run(row, start, length, RUN)
        counts += (radix_key >= min_key).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def _select_in_memory(row, length, top_k, result, column_stride, RUN: tl.constexpr):
    """Find the cut and write the chosen keys, whatever the row holds. Returns how many."""
    cut, above = tl.cast(NO_KEY, tl.int32), 0
    for done in range(32):
        trial = cut ^ (1 << tl.cast(31 - done, tl.int32))
        count = _count_in_memory(row, length, trial, RUN)
        # The last trial to fail is one more than the final cut.
        cut, above = tl.where(count >= top_k, trial, cut), tl.where(count >= top_k, above, count)

    cut, ties, written = tl.maximum(cut, NO_KEY + 1), top_k - above, 0
    for start in range(0, length, _SHORT_RUN):
        radix_key, position = _load_run(row, start, length, _SHORT_RUN)
        rest = result + tl.cast(written, tl.int64) * column_stride
        count, ties = _write_chosen(radix_key, position, cut, ties, rest, column_stride)
        written += count
    return written
