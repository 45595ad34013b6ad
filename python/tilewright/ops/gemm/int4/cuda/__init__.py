"""The `cuda` back end. Start at `launch.py`."""
