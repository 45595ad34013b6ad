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

def _hardware(ctx):
    ctx.file("BUILD.bazel", _BUILD.format(_PLATFORMS.get(_compute_capability(ctx), "cpu")))

hardware = repository_rule(implementation = _hardware, environ = ["PATH"], local = True)
