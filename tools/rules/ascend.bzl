"""Compiles a family's Ascend kernels: for the CPU simulator, and with CANN for a 910B.

The rule for CANN follows Huawei's documentation, and has never been run with CANN.
"""

load("@toolchain//:defs.bzl", "TOOLCHAIN")
load(":cuda.bzl", "HeadersInfo")
load(":toolchain.bzl", "NEEDS_DOWNLOADS")

NEEDS_NPU = ["//tools/platforms:ascend_910b"]

def _run(ctx, verb, compiler, arguments, inputs, name):
    output = ctx.actions.declare_file(name)
    ctx.actions.run(
        executable = compiler,
        arguments = arguments + ["-o", output.path],
        inputs = inputs + [ctx.file._versions],
        outputs = [output],
        env = {"PATH": TOOLCHAIN.path + ":/usr/bin:/bin"},
        mnemonic = "Ascend",
        progress_message = verb + " %{output}",
    )
    return output

def _unit(ctx, name):
    return "csrc/%s/ascend/%s" % (ctx.attr.family, name)

def _kernel_arguments(ctx, flags):
    pto = ["-isystem" + folder for folder in ctx.attr._pto[HeadersInfo].includes]
    return ["@" + flags.path, "-I."] + pto + [_unit(ctx, "kernels.cc")]

def _type_check(ctx):
    """Fails unless the 910B's own templates accept the kernels."""
    stamp = ctx.actions.declare_file(ctx.label.name + ".type_checked")
    ctx.actions.run_shell(
        command = '"$@" && touch ' + stamp.path,
        arguments = [ctx.file.compiler.path] + _kernel_arguments(ctx, ctx.file.type_check_flags),
        inputs = ctx.files.srcs + ctx.files._pto + [ctx.file.compiler],
        outputs = [stamp],
        mnemonic = "AscendTypeCheck",
        progress_message = "Type-checking %{label} for the 910B",
    )
    return stamp

def _ascend_extension(ctx):
    module = "_%s_%s" % (ctx.attr.family, ctx.label.name)
    compiler, sources = ctx.file.compiler, ctx.files.srcs
    arguments = _kernel_arguments(ctx, ctx.file.flags) + ["-c"]
    kernels = _run(ctx, "Compiling", compiler, arguments, sources + ctx.files._pto, module + ".o")

    # The binding is plain C++, and sees neither PTO nor the kernels' source.
    arguments = ["-xc++", "-std=c++20", "-O1", "-fPIC", "-fvisibility=hidden", "-I.", "-c"]
    arguments += ["-I" + TOOLCHAIN.python_include, "-I" + TOOLCHAIN.pybind11_include]
    arguments += ["-DTILEWRIGHT_MODULE=" + module, _unit(ctx, "binding.cc")]
    seen = [file for file in sources if file.basename.split(".")[0] in ("binding", "grid", "params")]
    binding = _run(ctx, "Compiling", compiler, arguments, seen, module + "_binding.o")

    objects = [kernels, binding]
    arguments = ["-shared"] + [file.path for file in objects] + ctx.attr.linkopts
    checks = [_type_check(ctx)] if ctx.file.type_check_flags else []
    name = module + TOOLCHAIN.extension_suffix
    extension = _run(ctx, "Linking", compiler, arguments, objects + checks, name)
    in_package = {"python/tilewright/ops/%s/%s" % (ctx.attr.family, name): extension}
    return [DefaultInfo(files = depset([extension]), runfiles = ctx.runfiles(symlinks = in_package))]

ascend_extension = rule(
    implementation = _ascend_extension,
    doc = "Links csrc/<family>/ascend/{kernels,binding}.cc into _<family>_<name>.",
    attrs = {
        "compiler": attr.label(allow_single_file = True, mandatory = True),
        "family": attr.string(mandatory = True),
        "flags": attr.label(allow_single_file = True, mandatory = True),
        "linkopts": attr.string_list(),
        "srcs": attr.label_list(allow_files = True),
        "type_check_flags": attr.label(allow_single_file = True),
        "_pto": attr.label(default = "@pto", providers = [HeadersInfo]),
        "_versions": attr.label(default = "@toolchain//:compiler_versions", allow_single_file = True),
    },
)

def ascend_targets(family):
    """:ascend for an NPU, and :ascend_sim, which only tests may depend on."""
    srcs = ["//csrc:common_ascend", "//csrc:%s_ascend" % family]
    ascend_extension(
        name = "ascend_sim",
        testonly = True,
        srcs = srcs,
        compiler = "@compiler//:g++",
        family = family,
        flags = "//csrc:common/ascend/simulator.flags",
        # The process may have loaded older runtimes, and a libgcc before 13 has no bf16.
        linkopts = ["-pthread", "-static-libstdc++", "-static-libgcc", "-Wl,--exclude-libs,ALL"],
        target_compatible_with = NEEDS_DOWNLOADS,
        type_check_flags = "//csrc:common/ascend/type_check.flags",
        visibility = ["//tests:__pkg__"],
    )
    ascend_extension(
        name = "ascend",
        srcs = srcs,
        compiler = "@cann//:bisheng",
        family = family,
        flags = "//csrc:common/ascend/bisheng.flags",
        linkopts = ["--cce-fatobj-link", "-lascendcl", "-lruntime", "-lstdc++"],
        target_compatible_with = NEEDS_NPU,
        visibility = ["//kernels:__pkg__", "//tests:__pkg__"],
    )
