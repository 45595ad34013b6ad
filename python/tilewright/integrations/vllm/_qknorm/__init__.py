"""QK-norm, RoPE and the cache write of an attention layer, in one kernel."""
