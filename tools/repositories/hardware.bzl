"""@hardware//:detected: the platform that this machine is."""

_PLATFORMS = {"9.0": "hopper"}

_BUILD = """\
platform(
    name = "detected",
    parents = ["@tilewright//tools/platforms:{}"],
    visibility = ["//visibility:public"],
)
"""

def _compute_capability(ctx):
    """That of the first GPU, or None."""
    smi = ctx.which("nvidia-smi")
    if not smi:
        return None
    result = ctx.execute([smi, "--query-gpu=compute_cap", "--format=csv,noheader"])
    return None if result.return_code else result.stdout.partition("\n")[0].strip()

def _has_910b(ctx):
    smi = ctx.which("npu-smi")
    return smi and "910B" in ctx.execute([smi, "info"]).stdout

def _hardware(ctx):
    platform = "ascend" if _has_910b(ctx) else _PLATFORMS.get(_compute_capability(ctx), "cpu")
    ctx.file("BUILD.bazel", _BUILD.format(platform))

hardware = repository_rule(implementation = _hardware, environ = ["PATH"], local = True)
