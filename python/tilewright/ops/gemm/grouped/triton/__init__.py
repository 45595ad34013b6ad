"""The Triton back end of `grouped_gemm`."""
