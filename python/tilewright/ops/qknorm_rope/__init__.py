"""RMS-norm of q and k, RoPE and the KV-cache write, in one pass over memory."""
