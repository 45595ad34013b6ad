"""Another pinned Python environment, installed only once a target needs it.

It lies outside the sandbox. `@<name>//:python` is a script that starts it. That names its folder,
which is named after the pins, so that Bazel sees them change. `:headers` are that Python's.
"""

load("//third_party:pins.bzl", "PYTHON")
load(":execute.bzl", "output_of", "provision")
load(":toolchain.bzl", "uses_host")

_PRINT_SITE_PACKAGES = "import sysconfig; print(sysconfig.get_path('purelib'))"

_BUILD = """\
load("@tilewright//tools/rules:cuda.bzl", "headers")

exports_files(["python"])

headers(
    name = "headers",
    srcs = glob(["include/**"]),
    includes = ["include"],
    visibility = ["//visibility:public"],
)
"""

def _environment(ctx):
    if uses_host(ctx):
        fail("--config=host installs nothing, so it has no @%s" % ctx.name)
    ctx.report_progress("Installing %s, which may take minutes" % ctx.name)
    prefix = provision(ctx, "python" + ctx.attr.version, ctx.attr.requirements)
    python = prefix + "/bin/python3"
    script = ["#!/bin/sh"]
    if ctx.attr.overlay:
        wheels = output_of(ctx, [python, "-c", _PRINT_SITE_PACKAGES])
        script.append('export PYTHONPATH="$PYTHONPATH:%s"' % wheels)
        python = ctx.read(Label("@toolchain//:python_path"))
    script.append('exec "%s" "$@"\n' % python)
    ctx.file("python", "\n".join(script), executable = True)
    ctx.symlink("%s/include/python%s" % (prefix, ctx.attr.version), "include")
    ctx.file("BUILD.bazel", _BUILD)

environment = repository_rule(
    implementation = _environment,
    attrs = {
        "overlay": attr.bool(doc = "Whether the toolchain supplies all but these wheels."),
        "requirements": attr.label(doc = "The wheels to install into it, each with its hash."),
        "version": attr.string(default = PYTHON),
    },
    local = True,
)
