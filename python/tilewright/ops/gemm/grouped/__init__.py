"""The GEMM of a mixture of experts."""
