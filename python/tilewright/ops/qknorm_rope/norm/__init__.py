"""The RMS norm of hidden states, with the add of a residual."""
