"""The Triton back end of `sort_by_expert` and `combine_experts`."""
