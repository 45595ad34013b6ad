"""The core of Qwen's gated delta net, with the rule on our kernels."""
