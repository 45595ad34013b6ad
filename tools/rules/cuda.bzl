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

def _nvcc(ctx, verb, arguments, inputs, output):
    ctx.actions.run(
        executable = TOOLCHAIN.cuda_home + "/bin/nvcc",
        arguments = ["--options-file", ctx.file._flags.path, "-o", output.path] + arguments,
        inputs = depset([ctx.file._flags, ctx.file._versions], transitive = inputs),
        outputs = [output],
        env = {"PATH": TOOLCHAIN.path + ":/usr/bin:/bin"},
        mnemonic = "Nvcc",
        progress_message = verb + " %{output}",
    )
    return output

def _compile(ctx, unit):
    libraries = [dep[HeadersInfo] for dep in ctx.attr.deps]
    folders = ["."] + TOOLCHAIN.binding_includes
    folders += [folder for library in libraries for folder in library.includes]
    own_headers = [file for file in ctx.files.srcs if file.extension in ("h", "cuh")]
    return _nvcc(
        ctx,
        "Compiling",
        arguments = ["-I" + folder for folder in folders] + ["-c", unit.path],
        inputs = [depset([unit] + own_headers)] + [library.files for library in libraries],
        output = ctx.actions.declare_file("objects/%s.o" % unit.basename),
    )

def _link(ctx, objects, name):
    return _nvcc(
        ctx,
        "Linking",
        arguments = ["-shared", "-L%s/lib" % TOOLCHAIN.cuda_home] + [o.path for o in objects],
        inputs = [depset(objects)],
        output = ctx.actions.declare_file(name),
    )

def _generated_kernels(ctx):
    units = [ctx.actions.declare_file("kernels_%d.cu" % shard) for shard in range(_SHARDS)]
    ctx.actions.run(
        executable = TOOLCHAIN.python,
        arguments = ["-I", ctx.file.generator.path] + [unit.path for unit in units],
        inputs = [ctx.file.generator],
        outputs = units,
        mnemonic = "GenerateKernels",
    )
    return _link(ctx, [_compile(ctx, unit) for unit in units], "_%s_kernels.so" % ctx.attr.family)

def _cuda_extension(ctx):
    family = ctx.attr.family
    objects = [
        _compile(ctx, file)
        for file in ctx.files.srcs
        if file.dirname == "csrc/%s/cuda" % family and file.extension in ("cu", "cc")
    ]
    if not objects:
        return []
    libraries = [_link(ctx, objects, "_%s_cuda%s" % (family, TOOLCHAIN.extension_suffix))]
    sources = []
    if ctx.attr.generator:
        libraries.append(_generated_kernels(ctx))
        sources = ctx.files.srcs + ctx.files.deps + [ctx.file._flags]  # to compile other kernels
    in_package = {"python/tilewright/ops/%s/%s" % (family, file.basename): file for file in libraries}
    runfiles = ctx.runfiles(sources, symlinks = in_package)
    return [DefaultInfo(files = depset(libraries), runfiles = runfiles)]

cuda_extension = rule(
    implementation = _cuda_extension,
    doc = """Links csrc/<family>/cuda/*.{cu,cc}, if there are any, into _<family>_cuda.

    Programs that depend on it find it in the package, beside the family's Python. The sources
    that `generator` writes become a second library there, _<family>_kernels.so.
    """,
    attrs = {
        "deps": attr.label_list(providers = [HeadersInfo]),
        "family": attr.string(mandatory = True),
        "generator": attr.label(allow_single_file = [".py"]),
        "srcs": attr.label_list(allow_files = True),
        "_flags": attr.label(default = "//csrc:nvcc.flags", allow_single_file = True),
        "_versions": attr.label(default = "@toolchain//:compiler_versions", allow_single_file = True),
    },
)
