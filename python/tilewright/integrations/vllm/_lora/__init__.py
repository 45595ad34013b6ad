"""LoRA: a punica wrapper on our kernels."""
