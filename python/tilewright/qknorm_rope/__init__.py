"""RMS-norm of q and k, RoPE and the KV-cache write, in one pass over memory.

As an attribute of `tilewright`, `qknorm_rope` is the function and not this package. Reach these
modules with `from tilewright.qknorm_rope import ...`, which does not go through that attribute.
"""
