"""LoRA on linear layers and on experts."""
