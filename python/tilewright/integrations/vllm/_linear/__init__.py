"""Quantised linear layers keep the kernel that vLLM chose, in which the product becomes ours."""
