"""Linear layers keep the method or kernel that vLLM chose, in which the product becomes ours."""
