"""The Triton back end of Kimi delta attention."""
