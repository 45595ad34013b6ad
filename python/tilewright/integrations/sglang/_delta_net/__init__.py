"""The gated delta net of Qwen3-Next and Qwen3.5, from its projections to its projection."""
