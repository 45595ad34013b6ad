"""The Triton back end of `quantize_fp8`."""
