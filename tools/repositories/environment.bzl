"""Another pinned Python environment, installed only once a target needs it.

It lies outside the sandbox. `@<name>//:python` is a script that starts it. That names its folder,
which is named after the pins, so that Bazel sees them change.
"""

load(":execute.bzl", "output_of", "provision")
load(":toolchain.bzl", "uses_host")

_PRINT_SITE_PACKAGES = "import sysconfig; print(sysconfig.get_path('purelib'))"

def _environment(ctx):
    if uses_host(ctx):
        fail("--config=host installs nothing: run the tests of @%s with pytest" % ctx.name)
    ctx.report_progress("Installing %s, which may take minutes" % ctx.attr.requirements)
    python = provision(ctx, ctx.name, ctx.attr.packages, ctx.attr.requirements) + "/bin/python3"
    script = ["#!/bin/sh"]
    if ctx.attr.overlay:
        wheels = output_of(ctx, [python, "-c", _PRINT_SITE_PACKAGES])
        script.append('export PYTHONPATH="$PYTHONPATH:%s"' % wheels)
        python = ctx.read(Label("@toolchain//:python_path"))
    script.append('exec "%s" "$@"\n' % python)
    ctx.file("python", "\n".join(script), executable = True)
    ctx.file("BUILD.bazel", 'exports_files(["python"])\n')

environment = repository_rule(
    implementation = _environment,
    attrs = {
        "overlay": attr.bool(doc = "Whether the toolchain supplies all but these wheels."),
        "packages": attr.string_list(doc = "The pinned Python, as conda-forge packages."),
        "requirements": attr.label(doc = "The wheels to install into it, each with its hash."),
    },
    local = True,
)
