"""The `triton` back end. Start at `launch.py`."""
