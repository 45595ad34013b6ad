"""Linear layers and experts whose weights are fp8, with a scale for each block."""
