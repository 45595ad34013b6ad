"""@families: the names of the packages under //kernels, so that no list of them is kept by hand.

ASCEND_FAMILIES are those that have kernels for Ascend.
"""

def _families(ctx):
    names, ascend = [], []
    for entry in ctx.workspace_root.get_child("kernels").readdir(watch = "yes"):
        if entry.is_dir:
            declaration = entry.get_child("BUILD.bazel")
            ctx.watch(declaration)
            if declaration.exists:
                names.append(entry.basename)
                kernels = ctx.workspace_root.get_child("csrc", entry.basename, "ascend/kernels.cc")
                ctx.watch(kernels)
                if kernels.exists:
                    ascend.append(entry.basename)
    ctx.file("defs.bzl", "FAMILIES = %r\nASCEND_FAMILIES = %r\n" % (sorted(names), sorted(ascend)))
    ctx.file("BUILD.bazel")

families = repository_rule(implementation = _families, local = True)
