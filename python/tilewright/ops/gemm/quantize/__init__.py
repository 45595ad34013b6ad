"""Quantises activations to fp8, for a GEMM with scales."""
