"""@vllm: a Python with the pinned vLLM, installed only once a target needs it.

It lies outside the sandbox. The script that starts it names its folder, which is named after the
pins, so that Bazel sees them change.
"""

load(":execute.bzl", "provision")
load(":toolchain.bzl", "uses_host")

def _vllm(ctx):
    if uses_host(ctx):
        fail("--config=host installs nothing: where vLLM is installed, run its tests with pytest")
    ctx.report_progress("Installing vLLM, which takes minutes and 10 GB the first time")
    prefix = provision(ctx, "vllm", ctx.attr.packages, ctx.attr.requirements)
    ctx.file("python", '#!/bin/sh\nexec "%s/bin/python3" "$@"\n' % prefix, executable = True)
    ctx.file("BUILD.bazel", 'exports_files(["python"])\n')

vllm = repository_rule(
    implementation = _vllm,
    attrs = {
        "packages": attr.string_list(doc = "The pinned Python, as conda-forge packages."),
        "requirements": attr.label(doc = "The wheels to install into it, each with its hash."),
    },
    local = True,
)
