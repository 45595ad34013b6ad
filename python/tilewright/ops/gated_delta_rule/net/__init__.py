"""The gated delta net: the rule, with the convolution before it and the gated norm after it."""
