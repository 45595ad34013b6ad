"""The wheel that `pip install .` would build, with the compiled extensions added."""

load("@toolchain//:defs.bzl", "TOOLCHAIN")
load(":cuda.bzl", "HeadersInfo")

def _wheel(ctx):
    # A folder, since the file's name holds a version that only pyproject.toml leads to.
    folder = ctx.actions.declare_directory(ctx.label.name)
    arguments = [ctx.file._builder.path, folder.path]
    if ctx.attr.python:
        arguments += ["--python", ctx.attr.python]
    if ctx.attr.manylinux and TOOLCHAIN.pinned:
        arguments += ["--platform", "manylinux_2_28_x86_64"]
    for link in ctx.attr.extensions[DefaultInfo].default_runfiles.symlinks.to_list():
        arguments += ["--extension", link.target_file.path, link.path]
    inputs = ctx.files.project + ctx.files.extensions + [ctx.file._builder, ctx.file._versions]
    if ctx.attr.cutlass:
        arguments += ["--nvrtc-headers", ctx.attr.cutlass[HeadersInfo].includes[0], TOOLCHAIN.cuda_home]
        inputs += ctx.files.cutlass
    ctx.actions.run(
        executable = TOOLCHAIN.python,
        arguments = ["-I"] + arguments,
        inputs = inputs,
        outputs = [folder],
        mnemonic = "Wheel",
    )
    return [DefaultInfo(files = depset([folder]))]

wheel = rule(
    implementation = _wheel,
    attrs = {
        "cutlass": attr.label(providers = [HeadersInfo], doc = "If the wheel is to compile GEMMs."),
        "extensions": attr.label(mandatory = True),
        "manylinux": attr.bool(doc = "Whether @compiler links them all, unless --config=host."),
        "project": attr.label(mandatory = True, doc = "pyproject.toml and all that it names."),
        "python": attr.string(doc = "The extensions' version, if not the toolchain's."),
        "_builder": attr.label(default = ":build_wheel.py", allow_single_file = True),
        "_versions": attr.label(default = "@toolchain//:package_versions", allow_single_file = True),
    },
)
