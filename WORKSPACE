workspace(name = "tilewright")

load("//third_party:pins.bzl", "CUTLASS", "PTO", "PYTHON", "SIMULATOR_COMPILER")
load("//tools/repositories:ascend.bzl", "cann", "simulator_compiler")
load("//tools/repositories:environment.bzl", "environment")
load("//tools/repositories:families.bzl", "families")
load("//tools/repositories:hardware.bzl", "hardware")
load("//tools/repositories:toolchain.bzl", "toolchain")
load("//tools/repositories:wheel_headers.bzl", "wheel_headers")

families(name = "families")

hardware(name = "hardware")

toolchain(
    name = "toolchain",
    packages = PYTHON,
    requirements = "//third_party:python/requirements.txt",
)

wheel_headers(
    name = "cutlass",
    includes = CUTLASS.includes,
    requirement = CUTLASS.requirement,
    sha256 = CUTLASS.sha256,
)

wheel_headers(
    name = "pto",
    includes = PTO.includes,
    pip_options = PTO.pip_options,
    requirement = PTO.requirement,
    sha256 = PTO.sha256,
)

simulator_compiler(
    name = "simulator_compiler",
    packages = SIMULATOR_COMPILER,
)

cann(name = "cann")

[
    environment(
        name = name,
        packages = PYTHON,
        requirements = "//third_party/%s:requirements.txt" % name,
    )
    for name in ("newest", "vllm", "vllm_newest")
]

environment(
    name = "oldest",
    overlay = True,
    packages = PYTHON,
    requirements = "//third_party/oldest:requirements.txt",
)

new_local_repository(
    name = "docs",
    build_file_content = """\
filegroup(
    name = "docs",
    srcs = glob(["*.md"]),
    visibility = ["//visibility:public"],
)
""",
    path = "docs",
)
