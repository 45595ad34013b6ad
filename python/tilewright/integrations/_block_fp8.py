"""Where our product in block-scaled fp8 is faster than the servers'."""

BLOCK = 128


def beats_deep_gemm(rows: int, k: int) -> bool:
    """Measured on an H200, on Qwen3's projections, each between other kernels as in an engine."""
    return rows < 32 or (rows <= 256 and k >= 12288)
