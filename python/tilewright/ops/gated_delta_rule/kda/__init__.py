"""Kimi delta attention (KDA): the gated delta rule with a decay for each key channel."""
