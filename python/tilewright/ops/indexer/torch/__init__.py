"""The `torch` back end. Start at `launch.py`."""
