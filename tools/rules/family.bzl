"""The one declaration of an op family, in kernels/<op>/BUILD.bazel."""

load("@families//:defs.bzl", "ASCEND_FAMILIES")
load("//third_party:pins.bzl", "OTHER_PYTHONS")
load(":ascend.bzl", "ascend_targets")
load(":cuda.bzl", "cuda_extension", "cuda_kernels")

FamilyInfo = provider("A family's back ends: a list for each kind of device.", fields = ["backends"])

def _specification(ctx):
    return [
        DefaultInfo(files = depset(ctx.files.srcs)),
        FamilyInfo(backends = {"cpu": ctx.attr.cpu, "cuda": ctx.attr.gpu}),
    ]

specification = rule(
    implementation = _specification,
    doc = "A family's oracle and cases, and the back ends that must meet them.",
    attrs = {
        "cpu": attr.string_list(allow_empty = False),
        "gpu": attr.string_list(allow_empty = False),
        "srcs": attr.label_list(allow_files = [".py"]),
    },
)

def op_family(name, cpu, gpu, cuda_deps = [], cuda_generator = None):
    """Declares a family. The wheel, the demo, the benchmark and //tests all follow from it.

    Args:
      name: the name of this folder, and of the family's in csrc/ and python/tilewright/ops/.
      cpu: the back ends that //tests:<name>_cpu forces.
      gpu: the back ends that //tests:<name>_gpu forces.
      cuda_deps: outside headers that the CUDA sources include, such as "@cutlass".
      cuda_generator: a script that writes more CUDA sources, to the paths that it is given.
    """
    specification(
        name = name,
        testonly = True,
        srcs = native.glob(["**/*.py"]) + ["//kernels:common"],
        cpu = cpu,
        gpu = gpu,
        visibility = ["//kernels:__subpackages__", "//tests:__pkg__"],
    )
    cuda = {
        "family": name,
        "srcs": ["//csrc:" + name],
        "visibility": ["//kernels:__pkg__", "//tests:__pkg__"],
    }
    cuda_kernels(name = "cuda_kernels", generator = cuda_generator, deps = cuda_deps, **cuda)
    cuda_extension(name = "cuda", kernels = ":cuda_kernels", deps = cuda_deps, **cuda)
    for version in OTHER_PYTHONS:
        cuda_extension(
            name = "cuda_" + version,
            kernels = ":cuda_kernels",
            python = version,
            tags = ["manual"],
            deps = cuda_deps + ["@python%s//:headers" % version],
            **cuda
        )
    if name in ASCEND_FAMILIES:
        ascend_targets(name)
