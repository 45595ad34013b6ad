"""The C++ headers inside a hash-pinned wheel, which is fetched only once a target needs them."""

load(":execute.bzl", "output_of")
load(":toolchain.bzl", "uses_host")

_BUILD = """\
load("@tilewright//tools/rules:cuda.bzl", "headers")

headers(
    name = {name},
    srcs = glob([folder + "/**" for folder in {includes}]),
    includes = {includes},
    visibility = ["//visibility:public"],
)
"""

def _wheel_headers(ctx):
    ctx.file("pin.txt", "%s --hash=sha256:%s\n" % (ctx.attr.requirement, ctx.attr.sha256))
    python = ctx.read(Label("@toolchain//:python_path"))
    download = [python, "-m", "pip", "download", "--quiet", "--dest=download"]
    download += ["--no-deps", "--only-binary=:all:", "--require-hashes", "--requirement=pin.txt"]
    download += ctx.attr.pip_options
    remedy = ""
    if uses_host(ctx):
        wheelhouse = ctx.workspace_root.get_child(ctx.getenv("TILEWRIGHT_WHEELHOUSE", "wheelhouse"))
        download += ["--no-index", "--find-links", wheelhouse]
        remedy = "Put its wheel in %s, or set TILEWRIGHT_WHEELHOUSE." % wheelhouse
    output_of(ctx, download, remedy)

    # Bazel chooses how to unpack a file by its name.
    ctx.symlink(ctx.path("download").readdir()[0], "download/wheel.zip")
    ctx.extract("download/wheel.zip")
    ctx.delete("download")
    ctx.file("BUILD.bazel", _BUILD.format(name = repr(ctx.name), includes = ctx.attr.includes))

wheel_headers = repository_rule(
    implementation = _wheel_headers,
    attrs = {
        "includes": attr.string_list(doc = "The wheel's folders that go on the include path."),
        "pip_options": attr.string_list(doc = "Choose among the wheels of several platforms."),
        "requirement": attr.string(),
        "sha256": attr.string(),
    },
)
