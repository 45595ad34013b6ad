"""Context parallel: one sequence across several ranks. Start at `rank.py`."""
