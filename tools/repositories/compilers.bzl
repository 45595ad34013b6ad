"""The pinned g++ and CANN's compiler, each set up only once a target needs it.

They lie outside the sandbox. Each repository holds a script that starts one, and that names its
version so that Bazel sees it change.
"""

load(":execute.bzl", "output_of", "provision")
load(":toolchain.bzl", "uses_host")

def _export(ctx, name, compiler, options = []):
    version = output_of(ctx, [compiler, "--version"]).replace("\n", " ")
    words = " ".join(['"%s"' % word for word in [compiler] + options])
    ctx.file(name, '#!/bin/sh\n# %s\nexec %s "$@"\n' % (version, words), executable = True)
    ctx.file("BUILD.bazel", 'exports_files(glob(["*"]))\n')

def _compiler(ctx):
    """Also writes nvcc.flags, which make it nvcc's host compiler, and the specs that they name."""
    if uses_host(ctx):
        ctx.file("nvcc.flags")
        ctx.file("specs")
        ctx.file("BUILD.bazel", 'exports_files(glob(["*"]))\n')
        return
    ctx.report_progress("Installing g++")
    compiler = provision(ctx, "compiler") + "/bin/x86_64-conda-linux-gnu-g++"
    _export(ctx, "g++", compiler)

    # conda's specs write the compiler's own folder into every library's RPATH. GCC's do not.
    ctx.file("specs", output_of(ctx, [compiler, "-dumpspecs"]) + "\n\n")

    # manylinux_2_28 promises only GCC 8's libstdc++, so each library holds a hidden copy of ours.
    # libgcc_s stays shared: an exception can cross libraries only if they use one unwinder.
    host_flags = "-specs=external/%s/specs,-static-libstdc++" % ctx.name
    ctx.file("nvcc.flags", '-ccbin "%s"\n-Xcompiler=%s\n' % (compiler, host_flags))

compiler = repository_rule(implementation = _compiler, local = True)

def _cann(ctx):
    home = ctx.getenv("ASCEND_HOME_PATH")
    if not home or not ctx.which("bisheng"):
        fail("CANN was not found: source its set_env.sh, which sets ASCEND_HOME_PATH and PATH")
    _export(ctx, "bisheng", ctx.which("bisheng"), ["-I%s/include" % home, "-L%s/lib64" % home])

cann = repository_rule(implementation = _cann, environ = ["PATH"], local = True)
