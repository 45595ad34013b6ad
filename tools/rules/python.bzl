"""Runs the toolchain's Python on the files that a target depends on, and on no others."""

load("@toolchain//:defs.bzl", "TOOLCHAIN")
load(":family.bzl", "FamilyInfo")

# Bazel starts a program in its tree of runfiles. `bazel run` also says where the user stood.
# A test's sandbox makes the real home read-only, and Triton and others keep their caches there.
_LAUNCHER = """\
#!/bin/sh
export PYTHONPATH="$PWD/python:$PWD:$PWD/../cutlass" PYTHONDONTWRITEBYTECODE=1
export PATH="{path}:$PATH" CUDA_HOME="{cuda_home}"
export HOME="${{TEST_TMPDIR:-$HOME}}"
cd "${{BUILD_WORKING_DIRECTORY:-.}}" || exit
exec "{python}" {arguments} "$@"
"""

_ATTRIBUTES = {
    "deps": attr.label_list(allow_files = True),
    "_versions": attr.label_list(
        default = ["@toolchain//:compiler_versions", "@toolchain//:package_versions"],
        allow_files = True,
    ),
}

def _program(ctx, arguments, files = [], python = TOOLCHAIN.python):
    launcher = ctx.actions.declare_file(ctx.label.name + ".sh")
    script = _LAUNCHER.format(
        arguments = " ".join(['"%s"' % argument for argument in arguments]),
        cuda_home = TOOLCHAIN.cuda_home,
        path = TOOLCHAIN.path,
        python = python,
    )
    ctx.actions.write(launcher, script, is_executable = True)
    runfiles = ctx.runfiles(files + ctx.files.deps + ctx.files._versions)
    runfiles = runfiles.merge_all([dep[DefaultInfo].default_runfiles for dep in ctx.attr.deps])
    return DefaultInfo(executable = launcher, runfiles = runfiles)

def _python_binary(ctx):
    return [_program(ctx, ctx.attr.arguments)]

python_binary = rule(
    implementation = _python_binary,
    doc = "`python <arguments>`, in the folder from which the user ran Bazel.",
    attrs = _ATTRIBUTES | {"arguments": attr.string_list()},
    executable = True,
)

_PYTEST = [
    "-m",
    "pytest",
    "-pno:cacheprovider",
    "--basetemp=$TEST_TMPDIR/pytest",
    "--junitxml=$XML_OUTPUT_FILE",
]

def _pytest_test(ctx):
    environment = {"TILEWRIGHT_TEST_DEVICE": ctx.attr.device} | ctx.attr.env
    if ctx.attr.family:
        backends = ctx.attr.backends or ctx.attr.family[FamilyInfo].backends[ctx.attr.device]
        environment["TILEWRIGHT_TEST_BACKENDS"] = ",".join(backends)
    arguments = _PYTEST + [file.short_path for file in ctx.files.srcs]
    python = ctx.file.python.short_path if ctx.file.python else TOOLCHAIN.python
    return [
        _program(ctx, arguments, ctx.files.srcs + ctx.files.family + ctx.files.python, python),
        RunEnvironmentInfo(environment, ctx.attr.env_inherit),
    ]

pytest_test = rule(
    implementation = _pytest_test,
    doc = "Runs suites on a device, forcing the back ends that their family declares for it.",
    attrs = _ATTRIBUTES | {
        "backends": attr.string_list(doc = "In place of the family's."),
        "device": attr.string(mandatory = True, values = ["cpu", "cuda", "npu"]),
        "env": attr.string_dict(),
        "env_inherit": attr.string_list(),
        "family": attr.label(providers = [FamilyInfo]),
        "python": attr.label(allow_single_file = True, doc = "In place of the toolchain's."),
        "srcs": attr.label_list(allow_empty = False, allow_files = [".py"]),
    },
    test = True,
)
