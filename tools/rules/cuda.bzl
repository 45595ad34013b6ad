"""Compiles a family's CUDA extension, from the same sources and flags as a first use does."""

load("@toolchain//:defs.bzl", "TOOLCHAIN")

# How many sources a generator writes. It fails if it expects another number.
_SHARDS = 8

HeadersInfo = provider("A header-only library.", fields = ["files", "includes"])

def _headers(ctx):
    includes = ["%s/%s" % (ctx.label.workspace_root, folder) for folder in ctx.attr.includes]
    files = depset(ctx.files.srcs)
    return [DefaultInfo(files = files), HeadersInfo(files = files, includes = includes)]

headers = rule(
    implementation = _headers,
    doc = "The headers of an outside repository.",
    attrs = {"includes": attr.string_list(), "srcs": attr.label_list(allow_files = True)},
)

KernelsInfo = provider(
    "The part of an extension that is the same for every Python.",
    fields = ["libraries", "objects"],
)

_ATTRIBUTES = {
    "deps": attr.label_list(providers = [HeadersInfo]),
    "family": attr.string(mandatory = True),
    "srcs": attr.label_list(allow_files = True),
    "_flags": attr.label_list(
        default = ["//csrc:nvcc.flags", "@compiler//:nvcc.flags"],
        allow_files = True,
    ),
    "_toolchain": attr.label_list(
        default = ["@compiler//:specs", "@toolchain//:compiler_versions"],
        allow_files = True,
    ),
}

# ptxas reports on stderr. All of that is kept, and only the rest of it is shown.
_KEEP_REPORT = """\
"$@" -Xptxas=-v 2>{report}
status=$?
grep -Ev '^ptxas info|bytes stack frame' {report} >&2
exit $status
"""

def _nvcc(ctx, verb, arguments, inputs, output, report = None):
    command = [TOOLCHAIN.cuda_home + "/bin/nvcc", "-o", output.path]
    command += ["--options-file=" + file.path for file in ctx.files._flags]
    ctx.actions.run_shell(
        command = _KEEP_REPORT.format(report = report.path) if report else '"$@"',
        arguments = command + arguments,
        inputs = depset(ctx.files._flags + ctx.files._toolchain, transitive = inputs),
        outputs = [output, report] if report else [output],
        env = {"PATH": TOOLCHAIN.path + ":/usr/bin:/bin"},
        mnemonic = "Nvcc",
        progress_message = verb + " %{output}",
    )
    return output

def _compile(ctx, unit, includes = [], report = None):
    libraries = [dep[HeadersInfo] for dep in ctx.attr.deps]
    folders = ["."] + includes + [folder for library in libraries for folder in library.includes]
    own_headers = [file for file in ctx.files.srcs if file.extension in ("h", "cuh")]
    return _nvcc(
        ctx,
        "Compiling",
        arguments = ["-I" + folder for folder in folders] + ["-c", unit.path],
        inputs = [depset([unit] + own_headers)] + [library.files for library in libraries],
        output = ctx.actions.declare_file("objects/%s/%s.o" % (ctx.label.name, unit.basename)),
        report = report,
    )

def _link(ctx, objects, name):
    return _nvcc(
        ctx,
        "Linking",
        arguments = ["-shared", "-L%s/lib" % TOOLCHAIN.cuda_home] + [o.path for o in objects],
        inputs = [depset(objects)],
        output = ctx.actions.declare_file(name),
    )

def _units(ctx, extension):
    folder = "csrc/%s/cuda" % ctx.attr.family
    return [file for file in ctx.files.srcs if (file.dirname, file.extension) == (folder, extension)]

def _generate(ctx):
    units = [ctx.actions.declare_file("kernels_%d.cu" % shard) for shard in range(_SHARDS)]
    ctx.actions.run(
        executable = TOOLCHAIN.python,
        arguments = ["-I", ctx.file.generator.path] + [unit.path for unit in units],
        inputs = [ctx.file.generator],
        outputs = units,
        mnemonic = "GenerateKernels",
    )
    return units

def _cuda_kernels(ctx):
    own, generated = _units(ctx, "cu"), _generate(ctx) if ctx.attr.generator else []
    reports = {unit: ctx.actions.declare_file(unit.basename + ".ptxas") for unit in own + generated}
    objects = {unit: _compile(ctx, unit, report = report) for unit, report in reports.items()}
    libraries = []
    if generated:
        name = "_%s_kernels.so" % ctx.attr.family
        libraries.append(_link(ctx, [objects[unit] for unit in generated], name))
    return [
        DefaultInfo(files = depset(reports.values())),
        KernelsInfo(libraries = libraries, objects = [objects[unit] for unit in own]),
    ]

cuda_kernels = rule(
    implementation = _cuda_kernels,
    doc = """Compiles csrc/<family>/cuda/*.cu, which see no Python. Its files are ptxas's reports.

    The sources that `generator` writes become a library of their own, _<family>_kernels.so.
    """,
    attrs = _ATTRIBUTES | {"generator": attr.label(allow_single_file = [".py"])},
)

def _cuda_extension(ctx):
    family, kernels = ctx.attr.family, ctx.attr.kernels[KernelsInfo]
    includes, suffix = [TOOLCHAIN.pybind11_include], TOOLCHAIN.extension_suffix
    if ctx.attr.python:
        suffix = ".cpython-%s-x86_64-linux-gnu.so" % ctx.attr.python.replace(".", "")
    else:
        includes.append(TOOLCHAIN.python_include)
    bindings = [_compile(ctx, unit, includes) for unit in _units(ctx, "cc")]
    if not bindings:
        return []
    module = _link(ctx, bindings + kernels.objects, "_%s_cuda%s" % (family, suffix))
    libraries = [module] + kernels.libraries

    # A family with a generator compiles its other kernels on demand.
    sources = ctx.files.srcs + ctx.files.deps + ctx.files._flags if kernels.libraries else []
    in_package = {"python/tilewright/ops/%s/%s" % (family, file.basename): file for file in libraries}
    runfiles = ctx.runfiles(sources, symlinks = in_package)
    return [DefaultInfo(files = depset(libraries), runfiles = runfiles)]

cuda_extension = rule(
    implementation = _cuda_extension,
    doc = """Links csrc/<family>/cuda/*.cc, if there are any, with `kernels` into _<family>_cuda.

    Programs that depend on it find it in the package, beside the family's Python.
    """,
    attrs = _ATTRIBUTES | {
        "kernels": attr.label(mandatory = True, providers = [KernelsInfo]),
        "python": attr.string(doc = "A version, if not the toolchain's. `deps` has its headers."),
    },
)
