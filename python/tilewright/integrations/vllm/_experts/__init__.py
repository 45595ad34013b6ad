"""Runs vLLM's routed experts on `moe_experts`. See docs/vllm_experts.md."""
