"""Multi-LoRA: every token of a batch takes its own low-rank adapter."""
