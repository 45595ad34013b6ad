"""Dispatch, checks and extension loading, shared by all ops and knowing none."""
