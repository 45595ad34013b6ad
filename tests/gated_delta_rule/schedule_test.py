"""Where the CUDA prefill cuts sequences, and how many blocks it starts. Deciding needs no GPU."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilewright.ops.gated_delta_rule.cuda import config

CLUSTERS = 66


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


@given(st.integers(0, 1 << 20), st.integers(1, 80))
def test_each_pass_over_pieces_is_one_wave(tokens, heads):
    assert chosen(tokens, heads).cuts * heads <= CLUSTERS


@pytest.mark.parametrize("heads", [1, 8, 22])
def test_by_the_model_a_shorter_sequence_never_takes_longer(heads):
    lengths = range(1, 8192, 64)
    times = [min(tokens, chosen(tokens, heads).cut_above) for tokens in lengths]
    assert times == sorted(times)
    assert times[-1] < lengths[-1]


@given(st.integers(1 << 14, 1 << 20), st.integers(1, 100), st.integers(1, 80))
def test_batch_invariant_cuts_do_not_depend_on_the_batch(tokens, sequences, heads):
    alone = chosen(1 << 14, heads, batch_invariant=True)
    batch = chosen(tokens, heads, sequences, batch_invariant=True)
    assert (batch.cut_above, batch.piece_tokens) == (alone.cut_above, alone.piece_tokens)


def test_a_dense_batch_of_sequences_too_short_to_cut_has_no_cuts():
    assert chosen(8192, 8, sequences=4).cuts
    assert not chosen(8192, 8, sequences=4, longest=2048).cuts
    assert chosen(32768, 8).cuts and not chosen(32768, 8, may_cut=False).cuts


def test_many_short_sequences_share_blocks_even_if_one_might_be_cut():
    schedule = chosen(16384, 8, sequences=64)
    assert schedule.cuts and schedule.clusters == CLUSTERS
