"""A linear layer with its adapters. Start at `api.py`."""
