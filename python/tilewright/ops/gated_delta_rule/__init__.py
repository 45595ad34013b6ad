"""The gated delta rule: chunked prefill, decode, and context parallel across ranks."""
