"""The product of 16-bit activations and 4-bit weights (W4A16). Start at `weights.py`."""
