"""The delta net's `cuda` back end: a file for each op."""
