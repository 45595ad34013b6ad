"""What a target may ask of the toolchain."""

# For the simulator's compiler, or another Python environment: --config=host skips such a target.
NEEDS_DOWNLOADS = select({
    "//tools/platforms:host_toolchain": ["//tools/platforms:pinned_toolchain"],
    "//conditions:default": [],
})
