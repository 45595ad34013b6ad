"""Multi-LoRA on the experts of a mixture-of-experts layer. Start at `api.py`."""
