"""Qwen's gated delta net, on our fused ops from its input projections to its output projection."""
