"""@toolchain: where Python and nvcc are, pinned or the host's own.

They lie outside the sandbox, where Bazel does not see them change. Every action and test therefore
reads a file that lists their versions.
"""

load("//third_party:pins.bzl", "PYTHON")
load(":execute.bzl", "output_of", "program", "provision")

def uses_host(ctx):
    """Whether the build runs under --config=host."""
    return ctx.getenv("TILEWRIGHT_TOOLCHAIN") == "host"

def _pinned_python(ctx):
    ctx.report_progress("Installing Python, torch and nvcc, which takes minutes the first time")
    return provision(ctx, "python" + PYTHON, ctx.attr.requirements) + "/bin/python3"

def _host_nvcc(ctx):
    home = ctx.getenv("CUDA_HOME")
    nvcc = ctx.path(home + "/bin/nvcc") if home else ctx.which("nvcc")
    nvcc = nvcc or ctx.path("/usr/local/cuda/bin/nvcc")
    if nvcc.exists:
        return nvcc.realpath
    if not ctx.getenv("ASCEND_HOME_PATH"):  # an Ascend host builds no CUDA
        fail("--config=host found no %s: put nvcc on PATH or set CUDA_HOME" % nvcc)
    return nvcc

def _describe(ctx, interpreter):
    script = ctx.path(Label(":describe_python.py"))
    ctx.watch(script)
    remedy = "With --config=host, TILEWRIGHT_PYTHON chooses the interpreter."
    return struct(**json.decode(output_of(ctx, [interpreter, script], remedy)))

def _toolchain(ctx):
    compiler = program(ctx, "g++")
    if uses_host(ctx):
        python = _describe(ctx, ctx.getenv("TILEWRIGHT_PYTHON") or program(ctx, "python3"))
        nvcc = _host_nvcc(ctx)
    else:
        python = _describe(ctx, _pinned_python(ctx))
        nvcc = ctx.path(python.site_packages + "/nvidia/cu13/bin/nvcc")

    ctx.file("defs.bzl", "TOOLCHAIN = %r\n" % struct(
        cuda_home = str(nvcc.dirname.dirname),
        extension_suffix = python.extension_suffix,
        path = "%s:%s" % (python.scripts, compiler.dirname),
        pinned = not uses_host(ctx),
        pybind11_include = python.pybind11_include,
        python = python.executable,
        python_include = python.include,
    ))
    ctx.file("python_path", python.executable)
    compilers = [output_of(ctx, [tool, "--version"]) for tool in (nvcc, compiler) if tool.exists]
    ctx.file("compiler_versions", "\n".join(compilers + python.binding_versions))
    ctx.file("package_versions", "\n".join(python.package_versions))
    ctx.file("BUILD.bazel", 'exports_files(["compiler_versions", "package_versions"])\n')

toolchain = repository_rule(
    implementation = _toolchain,
    attrs = {"requirements": attr.label(doc = "The wheels to install, each with its hash.")},
    local = True,
)
