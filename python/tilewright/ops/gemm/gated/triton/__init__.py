"""The Triton back end of `gated_activation`."""
