"""Kimi's layers keep vLLM's code, in which the kernels of the rule become ours."""
