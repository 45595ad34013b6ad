"""The matrix product of every type and layout, with scales, bias and activation fused in.

As an attribute of `tilewright`, `gemm` is the function and not this package. Reach these modules
with `from tilewright.gemm import ...`, which does not go through that attribute.
"""
