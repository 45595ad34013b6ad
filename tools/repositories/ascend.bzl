"""The compilers of the Ascend kernels, each set up only once a target needs it.

They lie outside the sandbox. Each repository holds a script that starts one, and that names its
version so that Bazel sees it change.
"""

load(":execute.bzl", "output_of", "provision")

def _export(ctx, name, compiler, options = []):
    version = output_of(ctx, [compiler, "--version"]).replace("\n", " ")
    words = " ".join(['"%s"' % word for word in [compiler] + options])
    ctx.file(name, '#!/bin/sh\n# %s\nexec %s "$@"\n' % (version, words), executable = True)
    ctx.file("BUILD.bazel", "exports_files([%r])\n" % name)

def _simulator_compiler(ctx):
    ctx.report_progress("Installing the g++ that builds the Ascend simulator")
    prefix = provision(ctx, "simulator", ctx.attr.packages)
    _export(ctx, "g++", prefix + "/bin/x86_64-conda-linux-gnu-g++")

simulator_compiler = repository_rule(
    implementation = _simulator_compiler,
    attrs = {"packages": attr.string_list(doc = "The pinned g++, as conda-forge packages.")},
    local = True,
)

def _cann(ctx):
    home = ctx.getenv("ASCEND_HOME_PATH")
    if not home or not ctx.which("bisheng"):
        fail("CANN was not found: source its set_env.sh, which sets ASCEND_HOME_PATH and PATH")
    _export(ctx, "bisheng", ctx.which("bisheng"), ["-I%s/include" % home, "-L%s/lib64" % home])

cann = repository_rule(implementation = _cann, environ = ["PATH"], local = True)
