"""Where the CUDA prefill cuts sequences, and how many blocks it starts. Deciding needs no GPU."""

from math import ceil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilewright.ops.gated_delta_rule.cuda import config

CLUSTERS = 66
HEADS = st.integers(1, 24)
LENGTHS = st.integers(0, 200) | st.integers(2000, 6000) | st.integers(0, 1 << 17)


def chosen(tokens, heads, sequences=1, batch_invariant=False, longest=None, may_cut=True):
    return config.choose(
        tokens,
        sequences,
        heads,
        longest=longest or tokens,
        may_cut=may_cut,
        in_order=True,
        num_sms=2 * CLUSTERS,
        batch_invariant=batch_invariant,
    )


def pieces_of(length, cutting):
    """Their lengths, by the rule of pieces.cuh."""
    if length <= cutting.cut_above:
        return [length]
    piece = max(64 * ceil(length / cutting.most_pieces / 64), cutting.shortest_piece)
    return [min(piece, length - first) for first in range(0, length, piece)]


def modelled_us(length, heads, batch_invariant):
    cutting = chosen(length, heads, batch_invariant=batch_invariant).cutting
    piece, *others = pieces_of(length, cutting)
    chunks = ceil(length / 64)
    return config._cut_us(chunks, piece // 64, heads) if others else config._uncut_us(chunks)


@given(st.lists(LENGTHS, max_size=40), st.integers(0, 5000), HEADS, st.booleans())
def test_any_packed_lengths_have_room_for_their_cuts(lengths, unused, heads, invariant):
    schedule = chosen(sum(lengths) + unused, heads, len(lengths), invariant)
    counts = [len(pieces_of(length, schedule.cutting)) - 1 for length in lengths]
    assert sum(counts) <= schedule.most_cuts
    assert [count > 0 for count in counts] == [x > schedule.cutting.cut_above for x in lengths]


@given(LENGTHS, st.integers(0, 300), HEADS, st.booleans())
def test_any_dense_batch_has_room_for_its_cuts(length, batch, heads, invariant):
    schedule = chosen(batch * length, heads, batch, invariant, longest=length)
    assert batch * (len(pieces_of(length, schedule.cutting)) - 1) <= schedule.most_cuts


@given(st.integers(0, 1 << 20), st.integers(1, 1000), HEADS)
def test_batch_invariant_maps_take_less_than_the_bytes_of_v_and_o(tokens, sequences, heads):
    cuts = chosen(tokens, heads, sequences, batch_invariant=True).most_cuts
    assert cuts * 256 * 128 * 4 <= tokens * 2 * 128 * 2


@given(st.integers(0, 1 << 20), st.integers(1, 80), st.booleans())
def test_each_pass_over_pieces_is_one_wave(tokens, heads, invariant):
    assert chosen(tokens, heads, batch_invariant=invariant).most_cuts * heads <= CLUSTERS


@pytest.mark.parametrize("heads", [1, 8, 22])
def test_by_the_model_a_shorter_sequence_never_takes_longer(heads):
    lengths = range(1, 8192, 64)
    times = [min(tokens, chosen(tokens, heads).cutting.cut_above) for tokens in lengths]
    assert times == sorted(times)
    assert times[-1] < lengths[-1]


@given(LENGTHS, st.integers(0, 1 << 20), st.integers(1, 100), HEADS)
def test_batch_invariant_cuts_do_not_depend_on_the_batch(length, more_tokens, sequences, heads):
    alone = chosen(length, heads, batch_invariant=True)
    batch = chosen(length + more_tokens, heads, sequences, batch_invariant=True)
    assert pieces_of(length, batch.cutting) == pieces_of(length, alone.cutting)


@pytest.mark.parametrize("heads", [1, 2, 4, 8, 12, 16, 22])
def test_by_the_model_batch_invariance_costs_a_lone_sequence_at_most_a_third(heads):
    for length in [*range(64, 1 << 15, 64), 1 << 17, 1 << 20]:
        assert modelled_us(length, heads, True) <= 4 / 3 * modelled_us(length, heads, False)


def test_a_dense_batch_of_sequences_too_short_to_cut_has_no_cuts():
    assert chosen(8192, 8, sequences=4).most_cuts
    assert not chosen(8192, 8, sequences=4, longest=2048).most_cuts
    assert chosen(32768, 8).most_cuts and not chosen(32768, 8, may_cut=False).most_cuts


def test_many_short_sequences_share_blocks_even_if_one_might_be_cut():
    schedule = chosen(16384, 8, sequences=64)
    assert schedule.most_cuts and schedule.clusters == CLUSTERS
