"""The Triton back end of `rms_norm`."""
