"""The matrix product of every type and layout, with scales, bias and activation fused in."""
